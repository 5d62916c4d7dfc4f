"""Every way of calling `generate` gives what the stock cache gives, on a cold cache or a warm one."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import GenerationConfig, pipeline

import kvcache
from kvcache.hf import models
from tests.logs import Events
from tests.models import EXACT, assert_same, generate, left_padded, tiny, tokens
from tests.passes import characters, joined, passes

WAYS = {
    "greedy": {},
    "sampled": {"do_sample": True},
    "several sequences": {"do_sample": True, "num_return_sequences": 3},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "chunked": {"prefill_chunk_size": 50},
}


@pytest.fixture
def model():
    return tiny()


def _seeded(*args, **options):
    torch.manual_seed(1)
    return generate(*args, **options)


def _warm(model, ids, mask=None, **settings):
    cache = kvcache.attach(model, **settings or EXACT)
    generate(model, ids, mask, cache, new=1)
    return cache


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("lengths", [[280], [280, 30]], ids=["alone", "padded"])
@pytest.mark.parametrize("held", [0, 260], ids=["cold", "warm"])
def test_ways_of_generating(model, way, lengths, held):
    ids, mask = left_padded([tokens(length) for length in lengths])
    cache = _warm(model, ids[:, :held], mask[:, :held]) if held else kvcache.attach(model, **EXACT)
    expected = _seeded(model, ids, mask, **WAYS[way])
    with passes(model) as seen:
        assert_same(_seeded(model, ids, mask, cache, **WAYS[way]), expected)
    assert sum(rows * count for rows, count in seen[:-5]) == len(lengths) * (280 - held)
    assert cache.length == 280 + 5


def test_sequences_from_one_prompt_share_its_pages_and_each_equals_its_solo_run(model):
    ids, cache, apart = tokens(1500), kvcache.attach(model), kvcache.attach(model)
    sequences, logits = generate(model, ids, cache=cache, do_sample=True, num_return_sequences=4, new=3)
    generate(model, tokens(1500, batch=4), cache=apart, new=3)
    assert apart.memory().vram - cache.memory().vram >= 3 * 10 * 2 * cache.kv.specs[0].slot_bytes * 0.8
    solo = _warm(model, ids, k="nl4")
    for row, expected in zip(sequences, logits, strict=True):
        assert_same(model(row[None, 1500:-1], past_key_values=solo.fork()).logits[0], expected[1:])


def test_beams_in_the_default_formats_keep_each_row_with_its_own_tokens(model):
    ids, cache = tokens(250), kvcache.attach(model)
    generate(model, ids, cache=cache, num_beams=3, new=12)  # a page is sealed on the way
    rows, step = torch.from_numpy(cache.transcript).long(), tokens(1, batch=3)
    alone = _warm(model, ids.repeat(3, 1), k="nl4")
    model(rows[:, 250:], past_key_values=alone)
    assert len(rows.unique(dim=0)) > 1  # two beams may share all but the last token, which is never fed
    assert_same(model(step, past_key_values=cache).logits, model(step, past_key_values=alone).logits)


def test_beams_from_embeddings_are_prefilled_once(model):
    options = {"inputs_embeds": model.get_input_embeddings()(tokens(30, batch=2)), "num_beams": 2, "max_new_tokens": 4}
    expected, cache = model.generate(**options), kvcache.attach(model)
    with passes(model) as seen:
        assert torch.equal(model.generate(**options, past_key_values=cache), expected)
    assert seen[0] == (2, 30)


# Each takes the cached rows, of 300 and 280 tokens. It gives the new rows, and the shape of the pass that reads them.
PROMPTS = {
    "longer": lambda a, b: ([joined(a, tokens(5)), joined(b, tokens(5))], (2, 5)),
    "the same": lambda a, b: ([a, b], (2, 1)),
    "shorter": lambda a, b: ([a[:, :100]], (1, 1)),
    "edited": lambda a, b: ([joined(a[:, :120], a[:, 120:] % 95 + 1)], (1, 180)),
    "unrelated": lambda a, b: ([tokens(40)], (1, 40)),
    "reordered": lambda a, b: ([joined(b, tokens(7)), joined(a, tokens(7))], (2, 7)),
    "without its padding": lambda a, b: ([joined(b, tokens(3))], (1, 3)),
    "padded anew": lambda a, b: ([joined(a, tokens(2)), joined(b, tokens(50))], (2, 50)),
    "one row for many": lambda a, b: ([joined(a, tokens(count)) for count in (9, 1, 30)], (3, 30)),
    "one row is unrelated": lambda a, b: ([a, tokens(10)], (2, 280)),
}


@pytest.mark.parametrize("case", PROMPTS)
def test_a_warm_cache_answers_for_the_new_prompt_and_reads_only_what_is_new(model, case):
    rows = tokens(300), tokens(280)
    cache = _warm(model, *left_padded(rows))
    rows, first_pass = PROMPTS[case](*rows)
    ids, mask = left_padded(rows)
    expected = generate(model, ids, mask)
    with passes(model) as seen:
        assert_same(generate(model, ids, mask, cache), expected)
    assert seen[0] == first_pass
    ids, mask = expected[0], joined(mask, torch.ones(len(mask), 6).long())
    positions = mask.sum(1, keepdim=True) - 1
    last = model(ids[:, -1:], mask, positions, past_key_values=cache).logits[:, 0]
    assert_same(last, generate(model, ids, mask, new=1)[1][:, 0])


def test_a_second_question_in_the_default_formats_equals_a_first(model):
    document, cache = tokens(600), kvcache.attach(model)
    model(document, past_key_values=cache)
    untouched, ids = cache.fork(), joined(document, tokens(10))
    generate(model, joined(document, ids[:, 600:] % 95 + 1), cache=cache)
    assert torch.equal(generate(model, ids, cache=cache)[1], generate(model, ids, cache=untouched)[1])


@pytest.mark.parametrize("window", [None, 40])
def test_a_shared_prefix_with_padding_after_it_equals_the_solo_runs(window):
    """Failure case 4. A sliding window counts no padding either."""
    model, shared, ends = tiny("mistral", sliding_window=window), tokens(300), [tokens(30), tokens(4)]
    cache = _warm(model, shared)
    cache.batch_repeat_interleave(2)
    ids, mask = left_padded(ends)
    _, logits = generate(model, joined(shared.repeat(2, 1), ids), joined(torch.ones(2, 300).long(), mask), cache)
    assert_same(logits, torch.cat([generate(model, joined(shared, end))[1] for end in ends]))


@pytest.mark.parametrize("way", ["greedy", "beams", "chunked"])
def test_a_generate_that_was_looked_up_before_attach_answers_for_its_own_prompt(model, way):
    stock, document = model.generate, tokens(100)
    ids, mask = left_padded([joined(document, tokens(60)), document[:, :90]])
    cache, options = _warm(model, joined(document, tokens(30))), {"attention_mask": mask, "max_new_tokens": 5}
    assert torch.equal(stock(ids, past_key_values=cache, **options, **WAYS[way]), stock(ids, **options, **WAYS[way]))
    assert cache.get_seq_length() >= 164


def test_new_tokens_alone_serve_beams_too(model):
    ids = tokens(50)
    logits = generate(model, ids[:, 40:], torch.ones_like(ids), _warm(model, ids[:, :40]), num_beams=2)[1]
    assert_same(logits, generate(model, ids, num_beams=2)[1])


@pytest.mark.parametrize("cause", ["freed", "embeddings", "positions"])
def test_what_cannot_be_reused_is_read_again_and_logged(cause):
    model, log, ids = tiny("mistral", sliding_window=40), Events(), tokens(600)
    cache = kvcache.attach(model, audit=log.logger, **EXACT)
    first = {
        "freed": {"input_ids": joined(ids[:, :290], tokens(400))},
        "embeddings": {"inputs_embeds": model.get_input_embeddings()(tokens(20))},
        "positions": {"input_ids": ids[:, :590], "position_ids": torch.arange(590)[None] * 2},
    }
    model(**first[cause], past_key_values=cache)
    assert_same(generate(model, ids, cache=cache), generate(model, ids))
    assert cause in log.named("decline")[0]["reason"]


def test_reading_a_long_document_again_is_announced_once(recwarn):
    model, document = tiny("mistral", sliding_window=40), tokens(1100)
    cache = kvcache.attach(model)
    for shared, warnings in ((20, 0), (20, 0), (1100, 0), (1100, 1), (1050, 1)):
        generate(model, joined(document[:, :shared], tokens(400)), cache=cache, new=1)
        assert sum("fork()" in str(each.message) for each in recwarn) == warnings


def test_hidden_states_cover_the_whole_prompt_on_a_warm_cache(model):
    ids, options = tokens(30), {"output_hidden_states": True, "return_dict_in_generate": True, "max_new_tokens": 2}
    output = model.generate(ids, past_key_values=_warm(model, ids), num_beams=2, **options)
    assert_same(output.hidden_states, model.generate(ids, num_beams=2, **options).hidden_states)


@pytest.mark.parametrize("drafter", ["prompt lookup", "draft model"])
@pytest.mark.parametrize("held", [1, 200, 250], ids=["cold", "warm", "wholly cached"])
def test_speculation_equals_plain_decoding(model, drafter, held):
    ids = tokens(250)
    options = {"prompt_lookup_num_tokens": 5} if drafter == "prompt lookup" else {"assistant_model": tiny()}
    expected = generate(model, ids, new=16)
    assert_same(generate(model, ids, cache=_warm(model, ids[:, :held]), new=16, **options), expected)


def test_speculation_in_the_default_formats_equals_plain_decoding(model):
    ids = tokens(380)
    plain, drafted = (_warm(model, ids[:, :-1], k="nl4") for _ in range(2))
    expected = generate(model, ids, cache=plain, new=12)
    assert_same(generate(model, ids, cache=drafted, new=12, prompt_lookup_num_tokens=8), expected)


def _drafting(model, depth):
    model.generation_config.update(num_assistant_tokens=depth, assistant_confidence_threshold=0.0)
    return model


@pytest.mark.parametrize("depth", [4, 40])
def test_a_rolling_cache_serves_a_draft_model_at_any_depth(model, depth):
    ids, draft, log = tokens(400), _drafting(copy.deepcopy(model), depth), Events()
    window = kvcache.attach(draft, window=16, tail=0, rollback=4, audit=log.logger)
    expected = generate(model, ids, new=depth + 4)
    options = {"assistant_model": draft, "assistant_cache": window, "new": depth + 4}
    with passes(draft) as seen:
        assert_same(generate(model, ids, cache=kvcache.attach(model, **EXACT), **options), expected)
    assert sum(count for _, count in seen if count > depth + 1) in (399, 400)
    assert window.length > 400
    assert log.named("decline") == []


def test_a_draft_model_with_an_attached_cache_drafts_what_it_would_alone(model):
    ids, draft = tokens(300), _drafting(copy.deepcopy(model), 40)
    options = {"assistant_model": draft, "assistant_cache": kvcache.attach(draft, window=1000, **EXACT), "new": 82}
    with passes(model) as seen:
        generate(model, ids, cache=kvcache.attach(model, **EXACT), **options)
    assert seen == [(1, 340), (1, 41)]


def test_a_draft_deeper_than_a_window_can_undo_is_still_right():
    model, ids, log = tiny("mistral", sliding_window=200), tokens(320), Events()
    cache = kvcache.attach(model, tail=0, rollback=0, audit=log.logger, **EXACT)
    options = {"assistant_model": _drafting(tiny(), 20), "new": 22}
    assert_same(generate(model, ids, cache=cache, **options), generate(model, ids, new=22))
    assert "rollback" in log.named("decline")[0]["remedy"]


def test_a_pipeline_answers_each_prompt(model):
    write, cache = pipeline("text-generation", model, tokenizer=characters(), device="cpu"), kvcache.attach(model)
    for prompt in ("The first prompt", "The second", "The second"):
        options = {"max_new_tokens": 5, "do_sample": False}
        assert write(prompt, past_key_values=cache, **options) == write(prompt, **options)
        assert cache.length == len(prompt) + 4


@pytest.mark.parametrize("field", [{"cache_implementation": "static"}, {"use_cache": False}, {"prefill_chunk_size": 7}])
@pytest.mark.parametrize("where", ["checkpoint", "argument"])
def test_what_a_generation_config_says_of_the_stock_cache_gives_way(model, field, where):
    ids = tokens(30)
    expected, cache = generate(model, ids), _warm(model, ids[:, :20])
    if where == "checkpoint":
        model.generation_config.update(**field)
    config = GenerationConfig(**field) if where == "argument" else None
    assert_same(generate(model, ids, cache=cache, generation_config=config), expected)
    assert cache.length == 35


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: cache.fork()])
def test_a_copy_goes_its_own_way(model, duplicate):
    shared = tokens(300)
    caches = [_warm(model, shared)]
    caches.append(duplicate(caches[0]))
    for cache in caches:
        ids = joined(shared, tokens(100))
        assert_same(generate(model, ids, cache=cache), generate(model, ids))
        assert cache.transcript[0, :400].tolist() == ids[0].tolist()
        cache.close()


@pytest.mark.parametrize("indices", [[2, 0], [True, False, True]])
def test_rows_can_be_repeated_and_selected(model, indices):
    ids, indices = tokens(300, batch=3), torch.tensor(indices)
    cache = _warm(model, ids[:, :-1])
    cache.batch_select_indices(indices)
    cache.batch_repeat_interleave(2)
    ids = ids[indices].repeat_interleave(2, 0)
    assert_same(model(ids[:, -1:], past_key_values=cache).logits, model(ids).logits[:, -1:])
    assert cache.transcript.tolist() == ids.tolist()


def test_the_length_that_the_model_sees_keeps_counting_past_a_window():
    """Failure case 7. With no sinks, `window` is the rule of a model's own sliding layers."""
    sliding, model, ids = tiny("mistral", sliding_window=40), tiny("mistral", sliding_window=None), tokens(700)
    model.load_state_dict(sliding.state_dict())
    cache = kvcache.attach(model, window=40, sinks=0, **EXACT)
    logits = [model(part, past_key_values=cache).logits for part in ids.split([690, *[1] * 10], 1)]
    assert cache.get_seq_length() == 700
    assert_same(joined(*logits), sliding(ids).logits)


def test_rolling_generation_stays_in_flat_memory(model):
    cache, ids, sizes = kvcache.attach(model, window=64), tokens(500), []
    for _ in range(3):
        ids, _ = generate(model, joined(ids, tokens(200)), cache=cache, new=60)
        sizes.append(cache.memory()[:2])
    assert (cache.length, len(set(sizes))) == (1279, 1)


def test_one_set_of_settings_serves_models_of_different_depth():
    """Failure case 3."""
    settings = {"k": "f32", "v": "f32", "tail": 16, "vram": "64MiB"}
    before, ids = copy.deepcopy(settings), tokens(200)
    for layers in (2, 4):
        model = tiny(num_hidden_layers=layers)
        assert_same(generate(model, ids, cache=kvcache.attach(model, **settings)), generate(model, ids))
        assert settings == before


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_generate_compiles_nothing(family):
    assert not kvcache.attach(tiny(family)).is_compileable


class _Reads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("cpu", "numpy", "item", "tolist", "__bool__", "__int__", "equal")
        return function(*args, **kwargs or {})


@contextmanager
def _reads_around_the_model(model):
    """For each call of `model`, those made on the way to its layers and back."""
    reads, counts, marks, decoder = _Reads(), [], [], models.decoder(model)

    def mark(*_):
        marks.append(reads.count)
        if len(marks) == 4:
            counts.append(marks[1] - marks[0] + marks[3] - marks[2])
            marks.clear()

    for module in (model, decoder):
        module.register_forward_pre_hook(mark)
        module.register_forward_hook(mark)
    with reads:
        yield counts


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_decode_step_reads_no_tensor_on_the_host(family):
    model = tiny(family)
    cache = kvcache.attach(model)
    with _reads_around_the_model(model) as counts:
        generate(model, *left_padded([tokens(30), tokens(9)]), cache, new=4)
    assert counts[0] > 0
    assert counts[1:] == [0, 0, 0]
