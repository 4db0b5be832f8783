# Fine-tunes a small chat model on GSM8K's word problems (Cobbe et al., 2021; MIT licence), whose
# train.jsonl and test.jsonl are at https://github.com/openai/grade-school-math.
#
#   varlen train examples/gsm8k.yaml
#   torchrun --nproc-per-node 8 -m varlen train examples/gsm8k.yaml
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  files: train.jsonl
  eval_files: test.jsonl
  prompt: question
  completion: answer
  separator: "\n"
  max_tokens: 2048
  batches_per_step: 8
optimizer: {name: adamw, lr: 1e-4}
train: {out: runs/gsm8k, eval_every: 25, checkpoint_every: 25}
