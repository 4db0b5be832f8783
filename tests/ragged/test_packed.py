import pytest
import torch
from torch.nn.utils import rnn

from examples import document_lstm
from tests.ragged.batches import assert_same, assert_same_packed, random_sequences, strided
from varlen import ragged

SEEDS = [0, 1, 2, 3, 4, 6, 7, 9]


def torch_pack(sequences):
    return rnn.pack_sequence(sequences, enforce_sorted=False)


def packed_like(packed, sequences):
    """Packs sequences in the order that `packed` has."""
    result = rnn.pack_sequence([sequences[i] for i in packed.sorted_indices.tolist()])
    return packed._replace(data=result.data, batch_sizes=result.batch_sizes)


def random_packed(seed, device, shortest=1):
    leaves = random_sequences(seed, device, empty=False)
    sequences = [leaf.repeat_interleave(shortest, 0) for leaf in leaves]
    packed = torch_pack(sequences)
    return leaves, sequences, packed._replace(data=strided(packed.data, seed))


@pytest.mark.cpu_levels
@pytest.mark.parametrize("seed", SEEDS)
def test_reverse_and_roll(seed, device):
    leaves, sequences, packed = random_packed(seed, device)
    expected = torch_pack([x.flip(0) for x in sequences])
    assert_same_packed(ragged.reverse_packed_sequence(packed), expected, leaves)
    for shifts in 0, 1, -7, -(2**63), 10**30 + 1, -(10**30):
        expected = torch_pack([x.roll(shifts % len(x), 0) for x in sequences])
        assert_same_packed(ragged.roll_packed_sequence(packed, shifts), expected, leaves)


@pytest.mark.parametrize("seed", SEEDS)
def test_head_and_last(seed, device):
    leaves, sequences, packed = random_packed(seed, device)
    for select, index in (ragged.select_head, 0), (ragged.select_last, -1):
        expected = torch.stack([x[index] for x in sequences])
        assert_same(select(packed), expected, leaves)
        assert_same(select(packed, unsort=False), expected[packed.sorted_indices], leaves)


@pytest.mark.parametrize("seed", SEEDS)
def test_tail_and_init(seed, device):
    n = seed % 3
    leaves, sequences, packed = random_packed(seed, device, shortest=n + 1)
    expected = packed_like(packed, [x[n:] for x in sequences])
    assert_same_packed(ragged.select_tail(packed, drop_first_n=n), expected, leaves)
    expected = packed_like(packed, [x[: len(x) - n] for x in sequences])
    assert_same_packed(ragged.select_init(packed, drop_last_n=n), expected, leaves)


def test_reduce_catted_sequences_on_a_small_case(device):
    data = [torch.tensor(words, device=device) for words in ([1, 2], [3, 4, 5, 6])]
    result = ragged.reduce_catted_sequences([(data[0], [2]), ragged.Ragged(data[1], [1, 3])])
    assert [x.tolist() for x in result] == [[4, 1, 3, 5, 2, 6], [3, 2, 1], [2, 1, 0], [2, 1, 0]]


@pytest.mark.parametrize("seed", range(4))
def test_reduce_catted_sequences(seed, device):
    counts = torch.randint(1, 4, (20,), generator=torch.Generator().manual_seed(seed)).tolist()
    leaves = random_sequences(seed, device, lengths=[1 + i * 7 % 3 for i in range(sum(counts))])
    sentences = iter(leaves)
    documents = [ragged.cat_sequence([next(sentences) for _ in range(n)]) for n in counts]
    flat = torch_pack(leaves)
    ranks = torch_pack(flat.unsorted_indices.split(counts)).data
    expected = rnn.PackedSequence(flat.data, flat.batch_sizes, ranks.argsort(), ranks)
    assert_same_packed(ragged.reduce_catted_sequences(documents), expected, leaves)


def test_a_two_level_lstm_equals_a_loop_over_documents(device):
    torch.manual_seed(0)
    model = document_lstm.DocumentEncoder(vocabulary=9, width=3).to(device, torch.float64)
    documents = [document_lstm.random_document(9).to(device) for _ in range(20)]

    def final_state(lstm, sequence):
        return lstm(sequence)[1][0].flatten()

    def encode(document):
        states = [final_state(model.words, model.embedding(ids)) for ids in document.unbind()]
        return final_state(model.sentences, torch.stack(states))

    actual, expected = model(documents), torch.stack([encode(d) for d in documents])
    torch.testing.assert_close(actual, expected)
    cotangent, weights = torch.randn_like(actual), list(model.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(actual, weights, cotangent),
        torch.autograd.grad(expected, weights, cotangent),
    )


def test_the_example_learns(capsys):
    document_lstm.main()
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 3
