"""Chats as clients build them. Each text that has to reach the prompt holds a word that begins with `Zq`."""

import json
import re


def tool(name, description, **parameters):
    function = {"name": name, "description": description, "parameters": {"type": "object", **parameters}}
    return {"type": "function", "function": function}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, arguments=None, name="weather", **more):
    arguments = {"city": f"Zqcity{number}"} if arguments is None else arguments
    function = {"name": name, "arguments": json.dumps(arguments) if isinstance(arguments, dict) else arguments}
    return {"id": f"abcDEF12{number}", "type": "function", "function": function, **more}


def calling(*calls, content=None, **more):
    return say("assistant", content, tool_calls=list(calls), **more)


def result(number, **more):
    return say("tool", f"Zqresult{number}", tool_call_id=f"abcDEF12{number}") | more


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def without(key, fields):
    return {name: value for name, value in fields.items() if name != key}


def texts_of(body):
    """The words that a prompt must hold."""
    return set(re.findall(r"Zq[a-z0-9]+", json.dumps(body)))


CITY = {"city": {"type": "string", "description": "The city"}}
WEATHER = tool("weather", "Zqforecast", properties=CITY, required=["city"])
RICH = tool(
    "search",
    'Zqsearch "quoted" <b> & it\'s é\nsecond line',
    properties={
        "query": {"type": "string", "description": "What to find", "default": "it's"},
        "limit": {"type": "integer", "description": "How many", "minimum": 1, "default": 10},
        "ratio": {"type": "number", "description": "A share", "default": 1e-07},
        "exact": {"type": "boolean", "description": "No variants", "default": False},
        "unit": {"type": "string", "description": "Unit", "enum": ["°C", "°F"]},
        "items": {"type": "array", "description": "Tags", "items": {"type": "string"}},
        "range": {"type": "object", "description": "Ends", "properties": {"from": {"type": "integer"}}, "required": []},
    },
    required=["query"],
)
PYDANTIC = tool(
    "book",
    "Zqbook",
    properties={
        "guest": {"$ref": "#/$defs/Guest"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None, "title": "Note"},
        "nights": {"type": ["integer", "null"]},
        "extras": {"type": "array", "items": {}},
        "labels": {"type": "object", "additionalProperties": {"type": "string"}},
        "kind": {"oneOf": [{"type": "string", "enum": ["a"]}, {"type": "integer"}]},
    },
    additionalProperties=False,
    **{"$defs": {"Guest": {"type": "object", "properties": {"Zqname": {"type": "string"}}}}},
)
BARE = {"type": "function", "function": {"name": "Zqclock"}}
VALUES = {
    "query": 'Zqquery "it\'s" <b> & é😀\u00a0\n\\',
    "limit": 3,
    "ratio": 1e-07,
    "exact": True,
    "none": None,
    "items": ["a", "it's\u00a0", 2.0, 1e22, None, False],
    "range": {"To": {}, "from": 1, "keys": []},
}

SYSTEM, ASK, ANSWER = say("system", "Zqsystem"), say("user", "Zqask"), say("assistant", "Zqanswer")
AGAIN, LATE, DEVELOPER = say("user", "Zqagain"), say("system", "Zqlate"), say("developer", "Zqdeveloper")
ROUND = [calling(call(1)), result(1)]

PLAIN = {
    "one message": [ASK],
    "system": [SYSTEM, ASK],
    "three turns": [SYSTEM, ASK, ANSWER, AGAIN],
    "odd text": [
        say("system", " \x1f Zqsystem\n"),
        say("user", '\n Zqask it\'s "é" 😀 <b> & {{ 1 }} \\n\r\n\u00a0'),
        say("assistant", "\n\nZqanswer \n"),
        say("user", "\tZqagain\u2003"),
    ],
    "names": [SYSTEM, ASK | {"name": "Ann"}, ANSWER | {"name": "Bot"}, AGAIN],
    "parts": [
        say(message["role"], parts(message["content"] + " ", f"Zqmore{at}"))
        for at, message in enumerate([SYSTEM, ASK, ANSWER, AGAIN])
    ],
    "user's parts": [say("user", parts("Zqask\n", " Zqmore"))],
    "empty system": [say("system", ""), ASK],
    "empty answer": [ASK, say("assistant", ""), AGAIN],
    "null answer": [ASK, say("assistant", None), AGAIN],
    "empty question": [ASK, ANSWER, say("user", "")],
    "developer": [DEVELOPER, ASK],
    "system and developer": [SYSTEM, DEVELOPER, ASK],
    "later developer": [SYSTEM, ASK, ANSWER, DEVELOPER, AGAIN],
    "two systems": [SYSTEM, LATE, ASK],
    "later system": [SYSTEM, ASK, ANSWER, LATE, AGAIN],
    "only a later system": [ASK, ANSWER, LATE, AGAIN],
    "system last": [SYSTEM, ASK, LATE],
    "system alone": [SYSTEM],
    "two questions": [ASK, AGAIN],
    "two answers": [ASK, ANSWER, say("assistant", "Zqmore"), AGAIN],
    "assistant first": [SYSTEM, ANSWER, ASK],
    "another role": [ASK, ANSWER, say("critic", "Zqcritic"), AGAIN],
    "earlier thinking": [ASK, ANSWER | {"reasoning_content": "Long ago"}, AGAIN],
    "thinking in tags": [ASK, say("assistant", "<think>\nLong ago\n</think>\n\nZqanswer"), AGAIN],
    "continued": [SYSTEM, ASK, say("assistant", "Zqanswer is ")],
    "calls without tools": [ASK, *ROUND],
}
WITH_TOOLS = {
    "tools": [ASK],
    "tools and system": [SYSTEM, ASK],
    "a call": [SYSTEM, ASK, *ROUND],
    "empty content": [ASK, calling(call(1), content=""), result(1)],
    "no content": [ASK, without("content", calling(call(1))), result(1)],
    "words and a call": [ASK, calling(call(1), content="Zqwords"), result(1)],
    "earlier words and a call": [ASK, calling(call(1), content="Zqwords"), result(1), ANSWER, AGAIN],
    "two calls": [ASK, calling(call(1), call(2)), result(1), result(2)],
    "two rounds": [SYSTEM, ASK, *ROUND, calling(call(2)), result(2), ANSWER, AGAIN],
    "named result": [ASK, calling(call(1)), result(1, name="weather")],
    "result in parts": [ASK, calling(call(1), content=parts("Zqwords")), result(1, content=parts("Zqa ", "Zqb"))],
    "empty result": [ASK, calling(call(1)), result(1, content="")],
    "long ids": [ASK, calling(call(1, id="toolu_01A09q90qw90lq9")), result(1, tool_call_id="toolu_01A09q90qw90lq9")],
    "no ids": [ASK, calling(without("id", call(1))), without("tool_call_id", result(1))],
    "numbers as ids": [ASK, calling(call(1, id=7)), result(1, tool_call_id=7)],
    "no type": [ASK, calling(without("type", call(1))), result(1)],
    "values": [ASK, calling(call(1, VALUES, "search")), result(1)],
    "compact arguments": [ASK, calling(call(1, '{"city":"Zqcity"}')), result(1)],
    "no arguments": [ASK, calling(call(1, {}, "Zqclock")), result(1)],
    "arguments cut off": [ASK, calling(call(1, '{"city": "Zqcut')), result(1)],
    "thinking and a call": [ASK, calling(call(1), reasoning_content="Thought now"), result(1)],
    "thinking, words and a call": [ASK, calling(call(1), content="Zqwords", reasoning="Thought now"), result(1)],
    "question after a result": [SYSTEM, ASK, *ROUND, AGAIN],
    "system after a result": [SYSTEM, ASK, *ROUND, LATE],
    "call without a result": [ASK, calling(call(1)), AGAIN],
    "result without a call": [ASK, result(1), AGAIN],
    "answer before a call": [ASK, ANSWER, *ROUND],
}
CHATS = {
    **{name: {"messages": messages} for name, messages in PLAIN.items()},
    **{name: {"messages": messages, "tools": [WEATHER]} for name, messages in WITH_TOOLS.items()},
    "rich tools": {"messages": [ASK], "tools": [WEATHER, RICH]},
    "pydantic's tool": {"messages": [ASK], "tools": [PYDANTIC]},
    "bare tool": {"messages": [ASK], "tools": [BARE]},
    "thinking on": {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": True, "thinking": True}},
    "thinking off": {"messages": [ASK, ANSWER, AGAIN], "chat_template_kwargs": {"enable_thinking": False}},
    "effort": {"messages": [ASK], "chat_template_kwargs": {"reasoning_effort": "high", "thinking_budget": 1024}},
}
