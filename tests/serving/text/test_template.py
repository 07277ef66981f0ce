import json
from pathlib import Path

import pytest

from glm_jax.checkpoint.files import BUNDLED
from glm_jax.errors import SetupError
from serving.errors import RequestError
from serving.text.template import ChatTemplate, read_template
from tests.models import shared

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def bundled(vocabulary):
    return read_template(Path(BUNDLED), vocabulary)


def test_the_bundled_template_has_glms_format(bundled, vocabulary):
    answer = {"role": "assistant", "content": " A ", "reasoning_content": "R"}
    tool = {"role": "tool", "content": "T"}
    messages = [{"role": "system", "content": "S"}, *HI, answer, *HI, answer, tool, tool]
    expected = (
        "[gMASK]<sop><|system|>S"
        "<|user|>Hi<|assistant|><think>{}</think>A"
        "<|user|>Hi<|assistant|><think>R</think>A"
        "<|observation|><tool_response>T</tool_response><tool_response>T</tool_response>"
        "<|assistant|><think>{}"
    )
    assert [bundled.encode(messages)] == vocabulary.encode([expected.format("", "")])
    kept = bundled.encode(messages, clear_thinking=False, enable_thinking=False)
    assert vocabulary.decode(kept) == expected.format("R", "</think>")


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_control_tokens_in_a_message_stay_text(bundled, vocabulary, role):
    def controls(prompt):
        return [token for token in prompt if token in vocabulary.control.values()]

    def encode(text):
        return bundled.encode([{"role": role, "content": text, "reasoning_content": text}])

    text = "<|us<|user|>er|> 12" + "".join(vocabulary.control) + "34"
    hostile = encode(text)
    harmless = encode("x")
    assert controls(hostile) == controls(harmless)
    assert vocabulary.decode(hostile) == vocabulary.decode(harmless).replace("x", text)


def test_the_real_template_gives_its_recorded_prompts(vocabulary):
    folder = shared("glm5/GLM-5.2")
    template = read_template(folder, vocabulary)
    cases = json.loads((folder / "template_renders.json").read_bytes())
    assert cases
    for case in cases:
        if "error" in case:
            with pytest.raises(RequestError, match="no attribute 'items'"):
                template.encode(**case["input"])
        else:
            assert [template.encode(**case["input"])] == vocabulary.encode([case["prompt"]])


@pytest.mark.parametrize(
    "source",
    ["{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}", "{{ raise_exception(1) }}"],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_a_400(vocabulary, source):
    with pytest.raises(RequestError, match="cannot render") as refusal:
        ChatTemplate(source, vocabulary).encode(HI)
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    ("source", "prompt"),
    [
        (
            "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
            "Hi",
        ),
        ("{{ ['改'] | tojson(true, 1) }}", '[\n "\\u6539"\n]'),
        ("{{ tools is none }} {{ documents is none }}", "True True"),
    ],
)
def test_a_template_has_what_transformers_gives_it(vocabulary, source, prompt):
    assert vocabulary.decode(ChatTemplate(source, vocabulary).encode(HI)) == prompt


@pytest.mark.parametrize("layout", ["files", "list", "mapping"])
def test_a_second_template_for_tools_is_found_and_used(tmp_path, vocabulary, layout):
    sources = {"default": "{{ eos_token }}", "tool_use": "{{ tools | length }}"}
    if layout == "files":
        (tmp_path / "chat_template.jinja").write_text(sources["default"])
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(sources["tool_use"])
    else:
        listed = [{"name": name, "template": source} for name, source in sources.items()]
        config = {"chat_template": listed if layout == "list" else sources}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "end"}')
    template = read_template(tmp_path, vocabulary)
    assert template.takes_tools
    assert vocabulary.decode(template.encode(HI, tools=None)) == "end"
    assert vocabulary.decode(template.encode(HI, tools=[{}])) == "1"


def test_a_broken_template_fails_at_start(vocabulary):
    with pytest.raises(SetupError, match="line 1"):
        ChatTemplate("{% if %}", vocabulary)


@pytest.mark.parametrize("listed", [False, True])
def test_the_template_may_be_in_the_tokenizers_config(tmp_path, vocabulary, listed):
    assert read_template(tmp_path, vocabulary) is None
    source = "{{ bos_token }}{{ messages[0].content | tojson }}"
    template = [{"name": "default", "template": source}] if listed else source
    config = {"chat_template": template, "bos_token": {"content": "<sop>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    prompt = read_template(tmp_path, vocabulary).encode([{"content": "<改>"}])
    assert [prompt] == vocabulary.encode(['<sop>"<改>"'])
