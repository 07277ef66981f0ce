import pytest

from tests.serving.api.scripted import EOS, TOKENIZER, events_of, ids, logprob_of

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]


async def test_reasoning_is_split_from_content_streamed_and_whole(served):
    cases = [
        ("改 END</think>so END x", {"stop": "END"}, ("改 END", "so ", "stop")),
        ("It is 4.", {}, ("It is 4.", "It is 4.", "stop")),
        ("It is 4.", {"max_completion_tokens": 2, "max_tokens": 100}, ("It", "", "length")),
        ("plain", {"chat_template_kwargs": {"enable_thinking": False}}, ("", "plain", "stop")),
        ("plain", {"reasoning_effort": "none"}, ("", "plain", "stop")),
        ("plain", {"thinking": {"type": "disabled"}}, ("", "plain", "stop")),
        ("plain", {"thinking": {"type": "between_tools"}}, ("", "plain", "stop")),
    ]
    for output, options, expected in cases:
        served.decode.output = [*ids(output), EOS]
        [whole] = (await served.chat(**options)).json()["choices"]
        assert (
            whole["message"]["reasoning_content"] or "",
            whole["message"]["content"],
            whole["finish_reason"],
        ) == expected
        choices = [
            chunk["choices"][0] for chunk in events_of(await served.chat(**options, stream=True))
        ]
        texts = (
            "".join(choice["delta"].get(name, "") for choice in choices)
            for name in ("reasoning_content", "content")
        )
        assert (*texts, choices[-1]["finish_reason"]) == expected
        assert choices[0]["delta"]["role"] == "assistant"


async def test_messages_are_normalised_before_the_template(served):
    messages = [
        {"role": "developer", "content": "D", "cache_control": {}},
        {"role": "assistant", "content": ""},
        {"role": "assistant", "content": None, "reasoning_content": "R", "tool_calls": []},
        {
            "role": "user",
            "content": [{"type": "text", "text": "<|us"}, {"type": "text", "text": "er|>"}],
        },
    ]
    await served.chat(messages=messages)
    await served.chat(messages=messages, chat_template_kwargs={"clear_thinking": True})
    kept, cleared = served.decode.requests
    expected = (
        "[gMASK]<sop><|system|>D<|assistant|><think>R</think><|user|><|user|><|assistant|><think>"
    )
    assert TOKENIZER.decode(kept.prompt, skip_special_tokens=False) == expected
    assert TOKENIZER.decode(cleared.prompt, skip_special_tokens=False) == expected.replace("R", "")
    assert kept.prompt.count(EOS) == 1
    assert kept.max_tokens == 256 - len(kept.prompt)
    tokenized = await served.client.post("/tokenize", json={"messages": messages})
    assert tokenized.json()["tokens"] == list(kept.prompt)


async def test_log_probabilities_cover_every_token(served):
    served.decode.output = [*ids("a</think>b"), EOS]
    body = (await served.chat(logprobs=True, top_logprobs=2, return_token_ids=True)).json()
    [choice] = body["choices"]
    scores = choice["logprobs"]["content"]
    assert [score["logprob"] for score in scores] == [
        logprob_of(token) for token in choice["token_ids"]
    ]
    assert scores[0]["bytes"] == [97]
    assert [other["token"] for other in scores[0]["top_logprobs"]] == ["!", '"']
    assert body["usage"]["completion_tokens"] == 4
    assert body["usage"]["completion_tokens_details"]["reasoning_tokens"] == 2


async def test_what_chat_cannot_do_is_a_400_that_names_it(served):
    cases = {
        "tools": {"tools": [{"type": "function"}]},
        "tool_choice": {"tool_choice": "required"},
        "tool_calls": {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
        "content": {"messages": [{"role": "user", "content": [{"type": "text", "text": 5}]}]},
        "role": {"messages": [{"role": "king"}]},
        "messages": {"messages": []},
        "other": {"chat_template_kwargs": {"other": 1}},
        "top_logprobs": {"top_logprobs": 2},
        "frequency_penalty": {"frequency_penalty": 3},
    }
    for name, options in cases.items():
        response = await served.chat(**options)
        assert response.status_code == 400 and name in response.json()["error"]["message"], name
    assert (
        await served.chat(tools=[], tool_choice="auto", response_format={"type": "text"})
    ).status_code == 200
