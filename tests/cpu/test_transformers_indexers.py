"""`use_sparse_kernels(train_indexer=...)` against the same loss in plain PyTorch on the stock model."""

import copy
import pickle

import pytest
import torch
import torch.utils._pytree as pytree

import keen_attn as ka

transformers = pytest.importorskip("transformers")

from dsa_models import ALL, changed, gradients_of, labelled, plain_indexer_loss, stock_model  # noqa: E402
from keen_attn.integrations.transformers import use_sparse_kernels  # noqa: E402
from transformers_problems import assert_same, batch, checkpointed_graph, generated  # noqa: E402

stages = pytest.mark.parametrize("stage", ["sparse", "warmup"])
INPUTS = labelled(batch("holes"))


def pair(stage, family="glm_moe_dsa", **options):
    """The changed model, and a stock one with the same weights that attends to the same keys."""
    model = changed(stock_model(family), train_indexer=stage, **options)
    return model, stock_model(family, **{"index_topk": 63} if stage == "warmup" else {})


def outcome(model, inputs=INPUTS, **options):
    output = model(**inputs, **options)
    return {"loss": output.loss, "indexer": output.indexer_loss} | gradients_of(model, output.loss)


def expected(stock, inputs=INPUTS, weight=1.0):
    loss, indexer = plain_indexer_loss(stock, inputs)
    return {"loss": loss + weight * indexer, "indexer": indexer} | gradients_of(
        stock, loss + weight * indexer
    )


def of_indexers(gradients, wanted=True):
    return {name: x for name, x in gradients.items() if (".indexer." in name) == wanted}


@stages
@pytest.mark.parametrize("family", ALL)
def test_gradients(family, stage):
    model, stock = pair(stage, family, indexer_loss_weight=0.5)
    got, wanted = outcome(model), expected(stock, weight=0.5)
    assert_same(got, wanted)
    assert_same(of_indexers(got), of_indexers(wanted))
    assert of_indexers(got).keys() == of_indexers(dict(model.named_parameters())).keys()


@stages
@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
def test_each_loss_reaches_its_own_parameters(family, stage):
    model, _ = pair(stage, family)
    alone = gradients_of(model, model(**INPUTS).indexer_loss)
    assert alone and not of_indexers(alone, False)
    both = gradients_of(model, model(**INPUTS).loss)
    language = gradients_of(model, model.eval()(**INPUTS).loss)
    assert language.keys() == of_indexers(both, False).keys()
    assert all(torch.equal(both[name], x) for name, x in (language | alone).items())


@stages
@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next_text", "deepseek_v4"])
def test_packed_documents_count_by_their_tokens(family, stage):
    (model, stock), ids = pair(stage, family), batch("whole")["input_ids"][:1]
    positions = torch.cat([torch.arange(7), torch.arange(12)])[None]
    got = model(ids, position_ids=positions).indexer_loss
    parts = [labelled({"input_ids": part}) for part in ids.split([7, 12], 1)]
    wanted = sum(plain_indexer_loss(stock, part)[1] * part["labels"].numel() / 19 for part in parts)
    assert_same({"loss": got} | gradients_of(model, got), {"loss": wanted} | gradients_of(stock, wanted))


@pytest.mark.parametrize(("family", "stage"), [("glm_moe_dsa", "warmup"), ("deepseek_v4", "sparse")])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, stage, reentrant):
    model, _ = pair(stage, family)
    wanted = outcome(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(None))
    assert_same(outcome(model, use_cache=False), wanted)
    assert len(calls) == 2


@stages
def test_one_graph_with_checkpointing(stage, fresh_compiler):
    stock = stock_model("glm_moe_dsa", num_hidden_layers=2, indexer_types=["full", "shared"])
    model = changed(stock, train_indexer=stage)
    wanted = outcome(model)
    assert_same(outcome(checkpointed_graph(model, backend="eager"), use_cache=False), wanted)


@stages
def test_lora(stage):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        targets = ["kv_b_proj", "q_a_proj", "wq_b", "wk", "weights_proj"]
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model, stock = pair(stage)
    wanted = expected(adapted(stock))
    assert_same(outcome(adapted(model)), wanted)
    assert_same(outcome(use_sparse_kernels(adapted(stock_model("glm_moe_dsa")), train_indexer=stage)), wanted)


def one_step(folder):
    """Of three batches, after which each parameter has fallen by its gradient."""
    return transformers.TrainingArguments(
        folder, per_device_train_batch_size=1, gradient_accumulation_steps=3, max_steps=1, optim="sgd",
        learning_rate=1.0, max_grad_norm=0.0, gradient_checkpointing=True, use_cpu=True, report_to=[],
    )  # fmt: skip


@stages
def test_trainer_accumulates_the_mean(stage, tmp_path):
    pytest.importorskip("accelerate")
    model, stock = pair(stage)
    inputs = labelled({"input_ids": batch("whole")["input_ids"]})
    rows = [{name: x[row] for name, x in inputs.items()} | {"unused": 0} for row in range(3)]
    trainer = transformers.Trainer(model, one_step(tmp_path), train_dataset=rows, eval_dataset=rows)
    got = {"loss": torch.tensor(trainer.train().training_loss)}
    got |= {name: stock.get_parameter(name) - x for name, x in model.named_parameters()}
    wanted = expected(stock, inputs)
    assert_same(got, {name: wanted[name] for name in got})
    assert trainer.evaluate()["eval_loss"] == pytest.approx(model(**inputs).loss.item(), rel=1e-5)


@pytest.mark.parametrize(("head", "shape"), [("Sequence", (3,)), ("Token", (3, 19))])
def test_trainer_accumulates_the_mean_under_a_classifier(head, shape, tmp_path):
    pytest.importorskip("accelerate")
    config = stock_model("axk2", pad_token_id=0).config
    model = changed(getattr(transformers, f"AXK2For{head}Classification")(config), train_indexer="sparse")
    before, ids = copy.deepcopy(model), batch("whole")["input_ids"]
    rows = [{"input_ids": x, "labels": y} for x, y in zip(ids, torch.ones(shape).long(), strict=True)]
    for row in rows if head == "Token" else []:
        row["labels"][1:] = -100
    transformers.Trainer(model, one_step(tmp_path), train_dataset=rows).train()
    got = {name: before.get_parameter(name) - x for name, x in model.named_parameters()}
    assert_same(of_indexers(got), gradients_of(before, before(ids).indexer_loss), 1e-3)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
def test_the_warmup_generates_densely(family):
    assert_same(*(generated(model.eval(), batch("left")) for model in pair("warmup", family)))


def test_a_later_call_changes_the_stage():
    model, stock = pair("warmup")[0], stock_model("glm_moe_dsa")
    assert_same(outcome(use_sparse_kernels(model, train_indexer="sparse")), expected(stock))
    output = use_sparse_kernels(model)(**INPUTS)
    assert "indexer_loss" not in output
    assert_same(gradients_of(model, output.loss), gradients_of(stock, stock(**INPUTS).loss))


def test_the_output():
    model, stock = pair("sparse")
    output = model(**batch("whole"), output_hidden_states=True, use_cache=False)
    wanted = stock(**batch("whole"), output_hidden_states=True, use_cache=False)
    assert isinstance(output, type(wanted)) and [*output] == [*wanted, "indexer_loss"]
    assert_same(*(dict(enumerate(x.hidden_states)) for x in (output, wanted)))
    assert pytree.tree_map(torch.Tensor.detach, output).indexer_loss == output.indexer_loss
    twin = pickle.loads(pickle.dumps(output))
    assert type(twin) is type(output) and [*twin] == [*output] and twin.indexer_loss == output.indexer_loss
    assert model(**batch("whole"), return_dict=False)[-1] == output.indexer_loss
    assert "indexer_loss" not in model.eval()(**batch("whole"))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_its_own_weights(clone):
    model, stock = pair("sparse")
    assert_same(outcome(clone(model)), expected(stock))
    assert all(x.grad is None for x in model.parameters())


def test_no_loss_is_dropped_silently():
    model, _ = pair("sparse")
    with pytest.raises(ka.UnsupportedError, match="call the whole model in training"):
        model.model(**batch("whole"))
    for x in of_indexers(dict(model.named_parameters())).values():
        x.requires_grad_(False)
    with pytest.warns(UserWarning, match="Unfreeze the indexers"):
        model(**INPUTS)


def test_refusals():
    model = stock_model("glm_moe_dsa")
    with pytest.raises(ValueError, match="train_indexer must be 'sparse', 'warmup' or None, got True"):
        use_sparse_kernels(model, train_indexer=True)
    with pytest.raises(ValueError, match="indexer_loss_weight must be at least 0, got -1"):
        use_sparse_kernels(model, train_indexer="sparse", indexer_loss_weight=-1)
    with pytest.raises(ValueError, match="needs a transformers model .* got a ModuleList"):
        use_sparse_kernels(model.model.layers, train_indexer="sparse")
    with pytest.raises(ka.UnsupportedError, match="kernels need a CUDA device"):
        use_sparse_kernels(model, "cute", train_indexer="warmup")(**INPUTS)
