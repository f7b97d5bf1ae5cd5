"""`rawmask.transformers.patch`, on tiny random models."""

import copy
import inspect
import pickle
import warnings

import pytest

from tests.transformers.tiny import ARCHITECTURES, OTHERS, batch, step, tiny, torch, transformers

patch = pytest.importorskip("rawmask.transformers").patch
peft = pytest.importorskip("peft")


def assert_same(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual[0][0], expected[0][0], rtol=tolerance, atol=0)
    assert (actual[1] - expected[1]).norm() <= 10 * tolerance * expected[1].norm()


def assert_served(model, tolerance=1e-4, **keywords):
    expected, head = step(model, **keywords), model.get_output_embeddings()
    linear, products = torch.nn.functional.linear, []
    assert patch(model) is model
    with pytest.MonkeyPatch.context() as spy:
        spy.setattr(
            torch.nn.functional,
            "linear",
            lambda x, w, *k, **more: products.append(w) or linear(x, w, *k, **more),
        )
        actual = step(model, **keywords)
    assert actual[0].logits is None and not any(w is head.weight for w in products)
    assert_same(actual, expected, tolerance)


@pytest.mark.filterwarnings("ignore")
def test_every_architecture_is_served_or_refused():
    served, refused = [], {}
    for kind in {name: kind for kind, name in ARCHITECTURES.items()}.values():
        if (model := tiny(kind)) is None:
            continue
        original, attributes = type(model), set(vars(model))
        try:
            assert_served(model)
            served.append(kind)
        except ValueError as error:
            refused[kind] = str(error)
            assert (type(model), set(vars(model))) == (original, attributes) and model.training
        except AssertionError as error:
            raise AssertionError(kind) from error
    print(len(served), "served; refused:", *refused.values(), sep="\n")
    assert len(served) >= 150
    assert {"gemma2", "cohere", "granite", "gptj", "mixtral"} <= set(served)


@pytest.mark.parametrize(
    ("kind", "changes", "keywords"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0}, {}),
        ("granite", {"logits_scaling": 8.0}, {"num_items_in_batch": torch.tensor([[10]])}),
        ("llama", {"tie_word_embeddings": True}, {"num_items_in_batch": 7}),
        ("llama", {}, {"shift_labels": batch()["labels"].flip(1)}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 1.0}, {}),
    ],
)
def test_options(kind, changes, keywords):
    assert_served(tiny(kind, **changes), **keywords)


def test_half_precision_and_checkpointing():
    model = tiny("cohere")
    model.gradient_checkpointing_enable()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert_served(model, 5e-3)
    assert_served(tiny("gemma2").bfloat16(), 5e-3)


def lora(model, **options):
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    )


def test_lora_before_and_after_the_patch():
    assert_served(lora(tiny("llama"), target_modules=["q_proj"]))
    model = lora(patch(tiny("llama")), target_modules=["q_proj"])
    actual = step(model)
    assert actual[0].logits is None
    assert_same(actual, step(patch(model, enabled=False)))


@pytest.mark.parametrize(
    "adapt",
    [
        lambda model: lora(model, target_modules=["lm_head"]),
        lambda model: lora(model, target_modules=["q_proj"], modules_to_save=["lm_head"]),
        lambda model: model.lm_head.register_forward_hook(lambda _, x, y: y.abs()) and model,
        lambda model: setattr(model, "loss_function", lambda logits, **_: logits.mean()) or model,
    ],
)
def test_a_changed_head_is_refused_or_right(adapt):
    with pytest.raises(ValueError, match=r"its head|loss_function"):
        patch(adapt(tiny("llama")))
    model = adapt(patch(tiny("llama")))
    with pytest.warns(UserWarning, match="builds its logits"):
        actual = step(model)
    assert_same(actual, step(patch(model, enabled=False)))


@pytest.mark.filterwarnings("ignore:rawmask")
def test_an_unforeseen_use_of_the_logits_is_still_right():
    class Odd(transformers.LlamaForCausalLM):
        use = None

        def forward(self, input_ids, labels, **_):
            logits = self.lm_head(self.model(input_ids).last_hidden_state) * 2
            logits = self.use(logits) if self.use else logits
            return transformers.modeling_outputs.CausalLMOutput(
                self.loss_function(logits, labels, logits.size(-1)), logits
            )

    def in_place(logits):
        logits[..., 0] = 9
        return logits

    model = Odd(tiny("llama").config).train()
    for use in (
        lambda z: z * -9,
        lambda z: 1 - z,
        in_place,
        lambda z: z.mul_(9),
        lambda z: torch.cat([z, z], -1),
        lambda z: z.tanh().tanh() * 50,
    ):
        model.use = None
        patch(model).use = use
        assert_same(step(model), step(patch(model, enabled=False)))
        with pytest.raises(ValueError, match=r"calls .* on the head's output"):
            patch(model)


def test_a_wrong_reading_is_caught(monkeypatch):
    monkeypatch.setattr("rawmask.transformers._deferred.run", lambda *_: torch.tensor(1.0))
    with pytest.raises(ValueError, match="its own loss on a few tokens"):
        patch(tiny("llama"))


def test_all_else_works_as_before(tmp_path):
    plain = tiny("gpt2")
    state = torch.get_rng_state()
    model = patch(copy.deepcopy(plain))
    assert torch.equal(state, torch.get_rng_state())
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert step(twin)[0].logits is None and model.lm_head.weight.grad is None
    assert step(model, return_dict=False)[0][1] is None
    assert model(batch()["input_ids"]).logits is not None

    model.eval().save_pretrained(tmp_path)
    for other in (plain.eval(), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert type(other) is transformers.GPT2LMHeadModel
        assert torch.equal(model(**batch()).logits, other(**batch()).logits)
        texts = [x.generate(batch()["input_ids"], max_new_tokens=3) for x in (model, other)]
        assert torch.equal(*texts)
    held = model.forward
    assert type(patch(patch(model), enabled=False).train()) is type(plain)
    assert held(**batch()).logits is not None


def test_it_compiles():
    model = tiny("gemma2")
    expected = step(model)
    actual = step(torch.compile(patch(model), backend="aot_eager"))
    assert actual[0].logits is None
    assert_same(actual, expected)


def test_max_kept_is_the_count_unless_it_is_given(monkeypatch):
    model, bounds = patch(tiny("llama")), []
    monkeypatch.setattr(
        "rawmask.transformers._deferred.run",
        lambda name, x, own, _: bounds.append(own["max_kept"]) or x.sum(),
    )
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    model(**batch())
    model._rawmask_options["max_kept"] = 15
    model(**batch())
    assert bounds == [(batch()["labels"][:, 1:] >= 0).sum(), 15]


def test_trainer_follows_the_unpatched_run(tmp_path):
    def losses(model):
        rows = [{name: x[i % 2].roll(i) for name, x in batch().items()} for i in range(12)]
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=3,
            learning_rate=1e-2,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            report_to=[],
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        return [x["loss"] for x in trainer.state.log_history[:3]] + [
            trainer.evaluate(rows)["eval_loss"]
        ]

    assert losses(patch(tiny("gemma2"))) == pytest.approx(losses(tiny("gemma2")), 1e-4)


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert", "t5", "bart", "whisper"])
def test_masked_models_and_encoder_decoders(kind):
    model = tiny(kind, OTHERS[kind])
    if kind == "bart":
        model.final_logits_bias.normal_()
    assert_served(model)


def test_a_trainer_that_goes_round_it_is_reported_once(tmp_path):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    rows = [{name: x[0].tolist() for name, x in batch().items()}] * 4
    common = {"max_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True, "report_to": []}
    common |= {"output_dir": tmp_path, "save_strategy": "no"}
    words = pytest.importorskip("tokenizers")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words.Tokenizer(words.models.WordLevel({"a": 0}, "a")), eos_token="a"
    )
    trainers = {
        "label_smoothing_factor": transformers.Trainer(
            patch(tiny("llama")),
            transformers.TrainingArguments(label_smoothing_factor=0.1, **common),
            train_dataset=rows,
        ),
        "SFTTrainer": trl.SFTTrainer(
            patch(tiny("llama")),
            trl.SFTConfig(bf16=False, **common),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
        ),
    }
    for cause, trainer in trainers.items():
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer.train()
        (message,) = (str(x.message) for x in caught if "rawmask" in str(x.message))
        assert cause in message


def test_patching_after_prepare_says_to_patch_first():
    accelerate = pytest.importorskip("accelerate")
    reset = accelerate.state.AcceleratorState._reset_state
    reset(True)
    try:
        prepare = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare
        assert step(prepare(patch(tiny("llama"))))[0].logits is None
        with pytest.raises(ValueError, match="Patch it first"):
            patch(prepare(tiny("llama")))
    finally:
        reset(True)
