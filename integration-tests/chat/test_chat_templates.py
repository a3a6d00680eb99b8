"""Templates against transformers. One file holds them all, and a variable picks one, so that one server will do."""

import json

import pytest
import transformers
from checkpoints import save_tiny
from harness import Server
from tokenizers import Tokenizer, processors

BOS = "<|im_start|>"
MESSAGES = [
    {"role": "system", "content": " \x1f be brief\n"},
    {"role": "user", "content": "it's <b>café</b> 😀 {{ 1 + 1 }}", "name": "Ann"},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nYes. ", "reasoning": "why"},
    {"role": "user", "content": "one,two  three"},
]
DATA = {"z": "<it's é😀\"\n\x7f>", "a": [1, 20.0, 1e-7, 1e22, 0.1, None, True, {}, []], "m": {"k": {"b": 1, "a": 2}}}
TEMPLATES = {
    "turns": """{{ bos_token }}{% for m in messages %}
    {% if m.role == 'user' %}
        [{{ loop.index0 }}/{{ loop.length }} {{ m.name }}] {{ m['content'] | trim }}
    {% else %}
        {{- m.content + eos_token -}}
    {% endif %}
    {# a comment #}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}""",
    "trimmed": "{% for m in messages %}{{ m.content | trim }}{{ eos_token }}{% endfor %}",
    "methods": """{% for m in messages %}{% set c = m.content %}
{{ c.strip() }}|{{ c.title() }}|{{ c.startswith(('it', 'one')) }}|{{ c.endswith('e') }}|{{ c.split() }}
{{ c.split('</think>')[-1].lstrip('\\n') }}|{{ c.rstrip() }}|{{ c.upper() }}|{{ c.replace('e', 'E') }}|{{ c[1:-2] }}
{{ c.split(',', 1) | length }}|{{ c.removeprefix('one') }}|{{ c | length }}|{{ m.role.capitalize() }}|{{ 'é' in c }}
{{ m.get('name', 'nobody') }}|{{ m.reasoning_content }}|{% for k, v in m.items() %}{{ k }} {% endfor %}{% endfor %}""",
    "json": """{{ data | tojson }} {{ data | tojson(indent=2) }} {{ data | tojson(ensure_ascii=True, sort_keys=True) }}
{{ data | tojson(separators=(',', ':'), indent=none) }} {{ {1: 'a'} | tojson }} {{ messages[1:2] | tojson }}""",
    "values": """{{ none }} {{ true }} {{ data.m }} {{ data.a[1] }} {{ data.a[2] }} {{ 7 // 2 }} {{ 7 / 2 }}
{{ ['a', none, false] }} {{ 'a' ~ 1 ~ none }} {{ tools is none }} {{ tools is iterable }} {{ 'a' is sequence }}
{{ gone }}{{ data is mapping }} {{ gone is defined }} {{ gone | default('d') }} {{ '%s-%d' | format('a', 1) }}""",
    "loops": """{% set ns = namespace(last=-1, seen=[]) %}
{% macro tag(role, close=false) %}<{{ '/' if close }}{{ role }}>{% endmacro %}
{% for m in messages[::-1] %}
  {% if m.role == 'assistant' %}{% continue %}{% elif m.role == 'system' %}{% break %}{% endif %}
  {% set ns.last = loop.index %}{% set ns.seen = ns.seen + [tag(m.role) + tag(m.role, close=true)] %}
{% endfor %}
{{ ns.last }} {{ ns.seen | join(', ') }}
{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | list | last }}""",
    "generation": """{% for m in messages %}
  {%- generation -%} {% set inner = 1 %}{{ m.content }} {% endgeneration %}
  {% generation %}
generation {{ inner }}{%- endgeneration %}{% endfor %}""",
    "text": """{{ data.a | string }} {{ data.a[2] | string }} {{ 'x' ~ data.a[2] ~ -1 ~ (data.a[3]) ~ 2 * 3 ~ '}}' }}
{{ data.a | join(' ') }} {{ ['\u00a0\u200b é\\\\', {'e-1': 1e-10}] }}
{{ data.a[2] | trim }} {{ 'a' ~ data.m.k['b'] if 1 is not none }}
{% raw %}{{ a ~ b }}{% endraw %}{# it's ~ #}""",
    "markup": """{{ "<a>" | safe + data.z + "'" | safe + data.m | tojson() }}
{{ data.z | e }} {{ '<' ~ ('>' | safe) }}""",
    "indent": """{{ '{\\n' | indent(4, first=true) }}|{{ 'a\\n\\nb\\n' | indent(2) }}|
{{ 'a\\n\\nb' | indent('>', true, true) }}""",
    "date": "{{ strftime_now('%d %b %Y, %B %A %-d') }}",
    "developer": "{% for m in messages %}{{ m.role == 'developer' }}{% endfor %}",
}
# transformers cannot run these, but published templates have them.
EXTENSIONS = """{% set n = namespace(all=[]) %}{% for a in 'abc' %}{%- set _ = n.all.append(a ~ '!') -%}{% endfor %}
{%- set first = n.all.pop(0) %}{% set last = n.all.pop() %}
{{ first }}{{ last }}{{ n.all }}{{ ('{"a": 1}' | from_json).a }}"""
FAULTY = {
    "raises": ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    "endless": ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "too many steps"),
    "doubling": (
        "{% set n = namespace(s='ab') %}{% for a in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}",
        "too many steps",
    ),
    "verbose": ("{% set s = 'a' * 99999 %}{% for a in range(999) %}{{ s }}{% endfor %}", "writes more than"),
}


@pytest.fixture(scope="module")
def folder(smol_folder, tmp_path_factory):
    """The real model, with a tokenizer that adds BOS, and a template saved with Windows' line endings."""
    folder = tmp_path_factory.mktemp("templates")
    for name in ["config.json", "model.safetensors"]:
        (folder / name).symlink_to(smol_folder / name)
    tokenizer = Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    eos = {"__type": "AddedToken", "content": "<|im_end|>", "special": True}
    config = {"bos_token": BOS, "eos_token": eos, "chat_template": "outranked by the file"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    cases = TEMPLATES | {"extensions": EXTENSIONS} | {name: text for name, (text, _) in FAULTY.items()}
    source = "".join(f"{{% if case == '{name}' %}}{text}{{% endif %}}\n" for name, text in cases.items()) + "end\n"
    (folder / "chat_template.jinja").write_text(source, newline="\r\n")
    return folder


@pytest.fixture(scope="module")
def templated(folder):
    with Server("--max-total-tokens", 512, model=folder) as server:
        yield server


@pytest.fixture(scope="module")
def reference(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def render(server, case, messages=MESSAGES):
    body = {"messages": messages, "chat_template_kwargs": {"case": case, "data": DATA}}
    return server.client.post("/chat_tokenize", json=body)


@pytest.mark.parametrize("case", TEMPLATES)
def test_a_template_renders_as_in_transformers(templated, reference, case):
    messages = [{"role": "developer", "content": "a"}] if case == "developer" else MESSAGES
    options = {"tokenize": False, "add_generation_prompt": True, "case": case, "data": DATA}
    before = reference.apply_chat_template(messages, **options)
    response = render(templated, case, messages)
    assert response.status_code == 200, response.text
    # The date may change between two of the three.
    text, after = response.json()["templated_text"], reference.apply_chat_template(messages, **options)
    assert text == (after if text == after else before)


def test_a_list_in_a_namespace_can_change_and_json_can_be_read(templated):
    assert render(templated, "extensions").json()["templated_text"] == "a!c!['b!']1end"


@pytest.mark.parametrize("case", ["turns", "trimmed"])
def test_a_continued_message_ends_as_in_transformers(templated, reference, case):
    expected = reference.apply_chat_template(MESSAGES[:3], tokenize=False, continue_final_message=True, case=case)
    assert render(templated, case, MESSAGES[:3]).json()["templated_text"] == expected


@pytest.mark.parametrize("case", FAULTY)
def test_a_template_that_fails_or_runs_away_is_an_error(templated, case):
    response = render(templated, case)
    assert (response.status_code, response.json()["error_type"]) == (422, "template_error")
    assert FAULTY[case][1] in response.json()["error"]


def test_there_is_exactly_one_bos(templated, reference):
    ids = [token["id"] for token in render(templated, "turns").json()["tokenize_response"]]
    assert ids == reference.apply_chat_template(MESSAGES, add_generation_prompt=True, case="turns")["input_ids"]
    assert (ids[0], ids.count(1)) == (1, 1)
    chat = {"messages": MESSAGES, "chat_template_kwargs": {"case": "turns"}, "max_tokens": 1}
    assert templated.client.post("/v1/chat/completions", json=chat).json()["usage"]["prompt_tokens"] == len(ids)

    plain = {"prompt": "one two", "max_tokens": 1, "echo": True, "logprobs": 0}
    scores = templated.client.post("/v1/completions", json=plain).json()["choices"][0]["logprobs"]
    assert (scores["tokens"][:3], scores["text_offset"]) == ([BOS, "one", " two"], [0, 0, 3, 7])


def test_a_template_that_does_not_compile_is_reported_at_the_start(tmp_path):
    (save_tiny(tmp_path) / "chat_template.jinja").write_text("{% for m in messages %}")
    with Server(model=tmp_path) as server:
        server.wait_for_log("Chat requests will be refused: the chat template in chat_template.jinja does not compile")
