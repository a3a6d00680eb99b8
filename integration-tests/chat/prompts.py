"""Renders chats under a template, here and in transformers, without a server."""

import copy
import itertools
import json
import re

from chats import texts_of
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from text_gen._native import PromptRenderer

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# What a template prints when it is given a list where it expects a text.
PRINTED_PARTS = re.compile(r"""['"]type['"]: ['"]text['"], ['"]text['"]""")
FAULTS = DIFFERENT, REFUSED, LOSSY = "differ from transformers'", "are refused", "lose a text"


class Template:
    def __init__(self, folder, source, special=()):
        self._names_developer = re.search("""['"]developer['"]""", source)
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens([*TOKENS.values(), *special])
        folder.mkdir(exist_ok=True)
        self.tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(TOKENS | {"chat_template": source}))
        self._theirs = PreTrainedTokenizerFast(tokenizer_object=self.tokenizer, chat_template=source, **TOKENS)
        self._renderer = PromptRenderer(str(folder / "tokenizer.json"))

    def prompt(self, messages, **fields):
        """Raises ValueError if the chat is refused."""
        return self._renderer.render(json.dumps({"messages": messages, **fields}))[0]

    def control_tokens(self, messages, **fields):
        added = self.tokenizer.get_added_tokens_decoder()
        _, ids = self._renderer.render(json.dumps({"messages": messages, **fields}))
        return [added[number].content for number in ids if number in added]

    def judge(self, body):
        """What became of a chat, and for a fault the details."""
        try:
            prompt = self.prompt(**body)
        except ValueError as error:
            return REFUSED, str(error)
        references = self._references(body)
        if prompt in references:
            return "equal transformers'", None
        if lost := _lost(body, prompt):
            return LOSSY, sorted(lost)
        # Templates may drop thinking on purpose, so it counts only where we keep it.
        thoughts = [message.get("reasoning_content") or message.get("reasoning") for message in body["messages"]]
        references = [
            it for it in references if all(thought in it for thought in thoughts if thought and thought in prompt)
        ]
        references = [it for it in references if not _has_words_after_result(body, it)]
        if not references:
            return "are reshaped, where transformers refuses or drops something", None
        if not self._names_developer and any(message["role"] == "developer" for message in body["messages"]):
            messages = [it | {"role": "system"} if it["role"] == "developer" else it for it in body["messages"]]
            if prompt == self.prompt(**body | {"messages": messages}):
                return "have `system` for `developer`, which the template does not know", None
        pairs = enumerate(zip(prompt, references[0], strict=False))
        same = max(0, next((at for at, (ours, theirs) in pairs if ours != theirs), len(prompt)) - 20)
        return DIFFERENT, f"{prompt[same : same + 80]!r} for {references[0][same : same + 80]!r}"

    def _references(self, body):
        """transformers' prompts that lose nothing. It leaves open whether arguments are an object or its JSON."""
        prompts = (self._reference(body, parses) for parses in (True, False))
        return [prompt for prompt in prompts if prompt and not _lost(body, prompt)]

    def _reference(self, body, parses_arguments):
        messages = copy.deepcopy(body["messages"])
        for message in messages:
            for call in message.get("tool_calls", []) if parses_arguments else []:
                if call["function"]["arguments"].endswith("}"):
                    call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        is_begun = messages[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not is_begun, "continue_final_message": is_begun, "tokenize": False}
        options |= body.get("chat_template_kwargs", {})
        try:
            return self._theirs.apply_chat_template(messages, body.get("tools"), **options)
        except Exception:  # A template can raise anything.
            return None


def _has_words_after_result(body, prompt):
    """Such a template also closes the turn, and drops the generation prompt."""
    for call, result in itertools.pairwise(body["messages"]):
        if call.get("tool_calls") and result["role"] == "tool":
            pairs = itertools.product(texts_of(call.get("content")), texts_of(result.get("content")))
            if any(prompt.find(words) > prompt.find(returned) for words, returned in pairs):
                return True
    return False


def _lost(body, prompt):
    return {word for word in texts_of(body) if word not in prompt} | set(PRINTED_PARTS.findall(prompt))
