"""Teaches SmolLM2-135M to write in capitals, with TRL's GRPO and this engine for the rollouts.

It needs `pip install trl`.
"""

import tempfile

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from actors_engine import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLACES = ["door", "wall", "gate", "shop", "road", "ship", "box", "train"]

llm = LLM(MODEL, dtype="float32", enable_weight_updates=True, kv_cache_config={"max_tokens": 4096})


def rollout(prompts, trainer):
    """TRL has already repeated each prompt once for each member of its group."""
    step = trainer.state.global_step
    llm.update_weights(trainer.model.state_dict(), version=f"step {step}")
    seeds = range(step * len(prompts), (step + 1) * len(prompts))
    params = [SamplingParams(max_tokens=6, temperature=1.0, logprobs=0, seed=seed) for seed in seeds]
    results = llm.generate(prompts, params, use_tqdm=False)
    replies = [result.outputs[0] for result in results]
    return {
        "prompt_ids": [result.prompt_token_ids for result in results],
        "completion_ids": [reply.token_ids for reply in replies],
        "logprobs": [
            [scores[token].logprob for token, scores in zip(reply.token_ids, reply.logprobs, strict=True)]
            for reply in replies
        ],
    }


def capitals(completions, **_):
    """The share of a completion's characters that are capital letters."""
    return [sum(map(str.isupper, text)) / max(len(text), 1) for text in completions]


with llm, tempfile.TemporaryDirectory() as output_dir:
    config = GRPOConfig(
        output_dir,
        max_steps=16,
        per_device_train_batch_size=16,
        num_generations=8,
        learning_rate=3e-5,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        bf16=False,
        activation_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
    )
    dataset = Dataset.from_dict({"prompt": [f"The sign on the {place} says:" for place in PLACES]})
    trainer = GRPOTrainer(MODEL, capitals, config, dataset, rollout_func=rollout)
    trainer.train()
    print(
        "Mean reward at each step:", *(f"{log['reward']:.2f}" for log in trainer.state.log_history if "reward" in log)
    )
