"""Small models of real architectures, and a Trainer for them."""

import peft
import tokenizers
import torch
import transformers

_SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2, "attention_dropout": 0.1}
_WORDS = ["[UNK]", *"abcdefghijklmnopqrs"]


def base(kind):
    """The last two are saved under other names than they have in memory."""
    torch.manual_seed(0)
    if kind == "vit":
        config = transformers.ViTConfig(image_size=4, patch_size=2, **_SIZES)
        return transformers.ViTForImageClassification(config)
    options = {"vocab_size": 20, "num_key_value_heads": 2, "tie_word_embeddings": True, **_SIZES}
    if kind == "mixtral":
        config = transformers.MixtralConfig(num_local_experts=2, **options)
    else:
        config = transformers.LlamaConfig(**options)
    return transformers.AutoModelForCausalLM.from_config(config)


def model(kind="llama"):
    if not kind.startswith("lora"):
        return base(kind)
    lora = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj"], task_type="CAUSAL_LM")
    if kind == "lora, built in":
        (found := base(kind)).add_adapter(lora)
        return found
    found = peft.get_peft_model(base(kind), lora, "own" if kind == "lora, named" else "default")
    if kind == "lora, second":
        found.add_adapter("own", lora)
        found.set_adapter("own")
    return found


def loaded(kind, folder):
    if kind == "lora":
        return peft.PeftModel.from_pretrained(base(kind), folder)
    found, left = type(base(kind)).from_pretrained(folder, output_loading_info=True)
    assert not any(left.values())
    return found


def tokenizer():
    words = tokenizers.models.WordLevel({word: at for at, word in enumerate(_WORDS)}, "[UNK]")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))


def trainer(kind="llama", *callbacks, folder="out", **options):
    generator = torch.Generator().manual_seed(0)
    if kind == "vit":
        images = torch.rand(20, 3, 4, 4, generator=generator)
        rows = [{"pixel_values": one, "labels": at % 2} for at, one in enumerate(images)]
    else:
        texts = torch.randint(20, (20, 6), generator=generator)
        rows = [{"input_ids": one, "labels": one} for one in texts]
    settings = {"max_steps": 6, "save_steps": 2, "logging_steps": 2, "learning_rate": 0.01}
    settings |= {"eval_strategy": "steps", "per_device_train_batch_size": 4, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, disable_tqdm=True, **settings | options)
    return transformers.Trainer(
        model(kind),
        arguments,
        transformers.default_data_collator,
        rows,
        rows[:4],
        processing_class=tokenizer(),
        callbacks=list(callbacks),
    )


class Weights(transformers.TrainerCallback):
    """What the model was after each step."""

    def __init__(self):
        self.at = {}

    def on_step_end(self, args, state, control, model, **rest):
        self.at[state.global_step] = {k: v.clone() for k, v in model.state_dict().items()}


def assert_has(found, weights):
    own = found.state_dict()
    assert own.keys() == weights.keys()
    assert [name for name in own if not torch.equal(own[name], weights[name])] == []


def spoiled(found):
    for one in found.parameters():
        if one.requires_grad:
            one.data.add_(1)
    return found
