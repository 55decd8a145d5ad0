"""Packed conversations on a real transformers model, under Trainer and TRL's SFTTrainer."""

from pathlib import Path

import pytest
import torch
from rank_support import CLIENT, DATA_ROOT, create_arguments, create_dataset, create_feed
from transformers import AutoTokenizer, BloomConfig, BloomForCausalLM, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

import feedline as fl
import feedline.hf
from feedline.torch import to_torch

CHATS = fl.read_jsonl("sums-test.jsonl").tokenize_chat("sums-tokenizer").select("tokens", "labels")
PACKS = CHATS.pack(["tokens", "labels"], 256, mode="best_fit")
LAYOUTS = {
    "padding-free packs": PACKS.batch(2, padding_free=True),
    "padding-free rows": CHATS.batch(4, padding_free=True),
    "fixed-length packs": PACKS.batch(2),
    "padded rows": CHATS.batch(4, pad=0),
    "buckets": CHATS.bucket("tokens", 6),
}


class FeedSFTTrainer(feedline.hf.TrainerMixin, SFTTrainer):
    pass


def create_model(**options):
    """Large initial weights make every logit depend visibly on the tokens that it attends to."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=128, initializer_range=0.5, **sizes, **options))


def create_sft_trainer(train_feed, eval_feed=None, **options):
    arguments = create_arguments(SFTConfig, bf16=False, gradient_checkpointing=False, **options)
    tokenizer = AutoTokenizer.from_pretrained(DATA_ROOT / "sums-tokenizer")
    return FeedSFTTrainer(
        create_model(), arguments, train_dataset=train_feed, eval_dataset=eval_feed, processing_class=tokenizer
    )


@pytest.fixture(scope="module")
def reference():
    """The logits of each conversation on its own, by its tokens, and the mean loss of all label tokens."""
    model, logits, losses = create_model(), {}, []
    for row in map(to_torch, CLIENT.stream(create_dataset(CHATS))):
        with torch.no_grad():
            logits[*row["tokens"].tolist()] = row_logits = model(row["tokens"][None].long()).logits[0]
        token_losses = torch.nn.functional.cross_entropy(row_logits[:-1], row["labels"][1:], reduction="none")
        losses.append(token_losses[row["labels"][1:] != -100])
    return logits, torch.cat(losses).mean().item()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_logits_equal_unpacked_logits(reference, attention):
    model, seen_tokens = create_model(attn_implementation=attention), set()
    for batch in create_feed(LAYOUTS["padding-free packs"], rank=0, world_size=1):
        assert type(batch["max_length_q"]) is int
        with torch.no_grad():
            logits, joined_logits = model(**batch, use_cache=False).logits[0], model(batch["input_ids"]).logits[0]
        lengths = batch["cu_seq_lens_q"].diff().tolist()
        assert len(lengths) == 1 or not torch.allclose(logits, joined_logits, atol=0.1)
        for tokens, packed_logits in zip(batch["input_ids"][0].split(lengths), logits.split(lengths), strict=True):
            torch.testing.assert_close(packed_logits, reference[0][*tokens.tolist()], atol=1e-4, rtol=1e-4)
            seen_tokens.add(tuple(tokens.tolist()))
    assert seen_tokens == reference[0].keys()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_evaluation_loss_is_mean_of_label_tokens_in_every_layout(reference, layout):
    arguments = create_arguments(use_cache=True)
    trainer = feedline.hf.Trainer(create_model(), arguments, eval_dataset=create_feed(LAYOUTS[layout]))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(reference[1], rel=1e-5)


def test_packs_that_cannot_be_separated_are_rejected():
    lengths = CHATS.pack(["tokens", "labels"], 256, mode="best_fit", segments="lengths")
    trainer = feedline.hf.Trainer(create_model(), create_arguments())
    with pytest.raises(fl.InvalidArgumentError, match="padding_free=True"):
        trainer.evaluate(create_feed(lengths.batch(2)))
    trainer = feedline.hf.Trainer(BloomForCausalLM(BloomConfig(vocab_size=128)), create_arguments())
    with pytest.raises(fl.InvalidArgumentError, match="neither position_ids nor seq_idx"):
        trainer.evaluate(create_feed(LAYOUTS["padding-free packs"]))


def test_sft_trainer_evaluates_each_token_once(reference):
    trainer = create_sft_trainer(feed := create_feed(LAYOUTS["padding-free packs"]), feed)
    losses = [trainer.evaluate(*datasets)["eval_loss"] for datasets in ([], [create_feed(LAYOUTS["padded rows"])])]
    assert losses == pytest.approx([reference[1]] * 2, rel=1e-5)


def test_sft_trainer_resumes_to_identical_weights():
    def train(checkpoint=None):
        feed = create_feed(LAYOUTS["padding-free rows"], global_batch_size=8, tail="pad")
        options = {"max_steps": 4, "gradient_accumulation_steps": 3, "save_strategy": "steps", "save_steps": 3}
        (trainer := create_sft_trainer(feed, learning_rate=0.01, **options)).train(checkpoint)
        trainer.accelerator.wait_for_everyone()
        return trainer

    first = train()
    resumed = train(Path(first.args.output_dir, "checkpoint-3"))
    assert (resumed.state.global_step, resumed.train_dataset.batch_count) == (4, 1)
    assert not first.model.lm_head.weight.equal(create_model().lm_head.weight)
    torch.testing.assert_close(resumed.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)
