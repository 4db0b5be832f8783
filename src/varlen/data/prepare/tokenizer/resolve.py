"""From a name, a path or an object to the tokenizer's files.

transformers rebuilds many tokenizers as it loads them, so that they differ from their own
tokenizer.json, and its version is the one that users train and generate with. Importing it takes
seconds, so what it made is cached under a hash of all that went into it.
"""

import hashlib
import importlib.metadata
import io
import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from varlen.data.prepare.tokenizer.frame import Frame
from varlen.data.remote import Remote, at_once, is_url
from varlen.data.spelling import option
from varlen.data.store.manifest import TokenizerFacts, checksum, hash_of
from varlen.data.store.tokenizer_files import TokenizerFiles

BYTES = "bytes"

_CACHE_VERSION = 3
_MORE_TEMPLATES = "additional_chat_templates"
_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".gguf"}
# For a tokenizer.json with nothing beside it to say which token is which.
_USUAL_SPELLINGS = {
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]"),
    "pad_token": ("<pad>", "<|pad|>", "[PAD]"),
    "mask_token": ("<mask>", "[MASK]"),
}


@dataclass(frozen=True)
class ResolvedTokenizer:
    name: str
    files: TokenizerFiles
    packed: bytes

    def with_template(self, template: str | os.PathLike[str]) -> "ResolvedTokenizer":
        """`template` is Jinja text, or a file of it."""
        is_text = isinstance(template, str) and ("{{" in template or "{%" in template)
        if is_text:
            text = str(template)
        elif is_url(template):
            text = io.TextIOWrapper(io.BytesIO(Remote(template).read()), "utf-8-sig").read()
        else:
            text = Path(template).read_text(encoding="utf-8-sig")
        others = {name: body for name, body in self.files.others.items() if ".jinja" not in name}
        files = replace(self.files, others=others | {"chat_template.jinja": text})
        return ResolvedTokenizer(self.name, files, files.pack())

    def has_files(self, files: TokenizerFiles) -> bool:
        facts = self.files.facts.copy()
        facts.pop("turn_end_token_ids", None)
        return replace(self.files, facts=facts) == files

    def is_for_encoder(self) -> bool:
        """Such a tokenizer has a mask token, and closes each text with a token of its own."""
        has_mask = self.files.facts["mask_token_id"] is not None
        return has_mask and len(Frame.of(self.files.backend, False, None).pieces[-1]) > 0

    def with_turn_ends(self, ids: list[int]) -> "ResolvedTokenizer":
        """For the manifest. The packed files stay as they are, and so does a store's recipe."""
        facts = self.files.facts.copy()
        facts["turn_end_token_ids"] = ids
        return replace(self, files=replace(self.files, facts=facts))


def resolve(tokenizer: Any, say: Callable[[str], None]) -> ResolvedTokenizer:
    if isinstance(tokenizer, Tokenizer):
        name, files = "a tokenizers.Tokenizer", _of_backend(tokenizer, {}, say)
    elif hasattr(tokenizer, "save_pretrained"):
        name, files = tokenizer.name_or_path or type(tokenizer).__name__, _of_object(tokenizer)
    elif not isinstance(tokenizer, str | os.PathLike):
        raise TypeError(f"tokenizer must be a name, a path or a tokenizer, got {tokenizer!r}")
    elif is_url(tokenizer):
        return _downloaded(Remote(tokenizer), say)
    elif tokenizer == BYTES:
        name, files = BYTES, _of_backend(_bytes_backend(), {"eos_token": "<|endoftext|>"}, say)
    elif file := _lone_file(Path(name := os.path.expanduser(tokenizer))):  # noqa: PTH111
        files = _of_file(file, say)
    else:
        return _through_transformers(name)
    return ResolvedTokenizer(name, files, files.pack())


def _downloaded(given: Remote, say: Callable[[str], None]) -> ResolvedTokenizer:
    """A file, or a folder without its weights."""
    with tempfile.TemporaryDirectory(prefix="varlen-") as scratch:
        copy = Path(scratch, "tokenizer")
        if not given.stat().is_folder:
            given.download(copy)
        else:
            listed = given.entries()
            if _MORE_TEMPLATES in listed:
                more = (given / _MORE_TEMPLATES).entries()
                listed |= {f"{_MORE_TEMPLATES}/{name}": one for name, one in more.items()}
            (copy / _MORE_TEMPLATES).mkdir(parents=True)
            names = [
                name
                for name, one in listed.items()
                if not one.is_folder and _may_belong(Path(name), one.size or 0)
            ]
            at_once(lambda name: (given / name).download(copy / name), names)
        try:
            found = resolve(copy, lambda line: say(line.replace(str(copy), str(given))))
        except ValueError as error:
            raise ValueError(str(error).replace(str(copy), str(given))) from None
    return replace(found, name=str(given))


def _may_belong(file: Path, size: int) -> bool:
    return file.suffix not in _WEIGHTS and size < 2**28


def _lone_file(path: Path) -> Path | None:
    """The tokenizer.json that is meant, where transformers has nothing to add."""
    if path.is_file():
        return path
    has_config = any((path / name).exists() for name in ("tokenizer_config.json", "config.json"))
    return (
        path / "tokenizer.json" if (path / "tokenizer.json").exists() and not has_config else None
    )


def _bytes_backend() -> Tokenizer:
    # ByteLevel spells a printable byte as itself, and the others, in order, from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    vocab = {token: index for index, token in enumerate([*letters, "<|endoftext|>"])}
    backend = Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>"])
    return backend


def _of_file(path: Path, say: Callable[[str], None]) -> TokenizerFiles:
    config: dict[str, Any] = {}
    try:
        backend = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if path.name == "tokenizer.json" and (beside := path.with_name(name)).exists():
                config |= json.loads(beside.read_bytes())
    except Exception as error:  # tokenizers raises no narrower one.
        raise ValueError(f"{path} cannot be read as a tokenizer.json: {error}") from None
    if config and (template := path.with_name("chat_template.jinja")).exists():
        config["chat_template"] = template.read_text(encoding="utf-8")
    return _of_backend(backend, config, say)


def named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """The spellings of `eos_token` and the like in a tokenizer's config."""
    return {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in config.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }


def _of_backend(
    backend: Tokenizer, config: dict[str, Any], say: Callable[[str], None]
) -> TokenizerFiles:
    named = named_tokens(config)
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    for key, spellings in _USUAL_SPELLINGS.items():
        if key not in named and len(found := added.intersection(spellings)) == 1:
            named[key] = found.pop()
            if key == "eos_token":
                say(f"The tokenizer names no end token, so {named[key]} is taken for it")
    written = {"tokenizer_class": "PreTrainedTokenizerFast", **named}
    others = {"tokenizer_config.json": json.dumps(written, indent=1)}
    if isinstance(config.get("chat_template"), str):
        others["chat_template.jinja"] = config["chat_template"]
    return _describe(backend, others, named)


def _of_object(tokenizer: Any) -> TokenizerFiles:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not isinstance(backend, Tokenizer):
        raise ValueError(
            f"{type(tokenizer).__name__} is not built on the `tokenizers` library, which varlen "
            f"needs; tokenize with it yourself, and pass the ids with {option('tokens')}"
        )
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        others = {
            str(path.relative_to(folder)): path.read_text(encoding="utf-8")
            for path in sorted(Path(folder).rglob("*"))
            if path.suffix == ".jinja" or path.name == "tokenizer_config.json"
        }
    return _describe(backend, others, tokenizer.special_tokens_map)


def _describe(backend: Tokenizer, others: dict[str, str], named: dict[str, Any]) -> TokenizerFiles:
    vocab = backend.get_vocab(with_added_tokens=True)
    ids = {key: vocab.get(token) for key, token in named.items() if isinstance(token, str)}
    specials = {at for at, token in backend.get_added_tokens_decoder().items() if token.special}
    facts = TokenizerFacts(
        fingerprint=hash_of(vocab),
        vocab_size=max(vocab.values(), default=-1) + 1,
        pad_token_id=ids.get("pad_token"),
        eos_token_id=ids.get("eos_token"),
        mask_token_id=ids.get("mask_token"),
        special_token_ids=sorted(specials | {at for at in ids.values() if at is not None}),
    )
    described = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    return TokenizerFiles(described, others, facts)


def _version_of(name: str) -> object:
    """What changes whenever the tokenizer's files do."""
    if (folder := Path(name)).is_dir():
        files = sorted([*folder.iterdir(), *folder.glob(f"{_MORE_TEMPLATES}/*")])
        return [
            (file.name, checksum(file))
            for file in files
            if file.is_file() and _may_belong(file, file.stat().st_size)
        ]
    if name.startswith((".", "/", "~")) or name.endswith(".json") or name.count("/") > 1:
        raise FileNotFoundError("there is no such file or folder")
    from huggingface_hub import errors, hf_hub_download

    for file in ("tokenizer_config.json", "config.json"):
        with suppress(errors.EntryNotFoundError):
            return name, Path(hf_hub_download(name, file)).parent.name  # The commit.
    return name, Path(hf_hub_download(name, "tokenizer.json")).parent.name


def _through_transformers(name: str) -> ResolvedTokenizer:
    try:
        libraries = [importlib.metadata.version(one) for one in ("transformers", "tokenizers")]
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
        cached = (
            home / "varlen" / "tokenizers" / hash_of(_CACHE_VERSION, libraries, _version_of(name))
        )
        with suppress(OSError, ValueError, TypeError):
            # A line of JSON, which is read much sooner than the packed files that follow it.
            line, _, packed = cached.read_bytes().partition(b"\n")
            digest, *parts = json.loads(line)
            if digest == hashlib.sha256(packed).hexdigest():
                return ResolvedTokenizer(name, TokenizerFiles(*parts), packed)

        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(loaded) <= len(loaded.all_special_ids):
            raise ValueError("it has no vocabulary")
    except Exception as error:  # The hub's client and transformers raise many kinds.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ValueError(
            f'the tokenizer "{name}" cannot be loaded: {cause.rstrip(".")}. A tokenizer is a '
            'name on the Hugging Face hub, a folder, a tokenizer.json, or "bytes"'
        ) from None
    files = _of_object(loaded)
    packed = files.pack()
    with suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cached.parent, delete=False) as file:
            parts = [hashlib.sha256(packed).hexdigest(), files.backend, files.others, files.facts]
            file.write(json.dumps(parts, separators=(",", ":")).encode() + b"\n" + packed)
        Path(file.name).replace(cached)
    return ResolvedTokenizer(name, files, packed)
