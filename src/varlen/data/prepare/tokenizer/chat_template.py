"""A chat template, and the forms in which it takes messages.

Templates differ in whether content is a text or a list of parts, and in whether a call's arguments
are an object or its JSON. Given the other form, many write nothing, or Python's `repr`. So each
form is tried once, on a chat of stand-ins.
"""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from typing import Any, Literal

from tokenizers import Tokenizer, models

from varlen.data.prepare.tokenizer.resolve import named_tokens
from varlen.data.store.tokenizer_files import TokenizerFiles

Message = dict[str, Any]
Form = Literal["text", "object", "either"]

_GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*(end)?generation\s*([-+]?%\})")

# Stand-ins, of letters and digits alone so that no filter changes them. Mistral wants an id of 9.
ASKED, SAID, THOUGHT, RESULT = "qzasked", "qzsaid", "qzthought", "qzresult"
NAME, VALUE, CALL_ID = "qzname", "qzvalue", "qzcallid0"

_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "b"}}}
_FUNCTION = {"name": "qztool", "description": "c", "parameters": _SCHEMA | {"required": ["a"]}}
_BESIDE_A_CHAT = {
    "tools": [{"type": "function", "function": _FUNCTION}],
    "documents": [{"title": "qztitle", "text": "qzdocument"}],
}


class BadConversation(ValueError):
    pass


def applier_of(files: TokenizerFiles) -> Any:
    """A tokenizer for `apply_chat_template` alone: with no vocabulary, it loads at once."""
    from transformers import PreTrainedTokenizerFast

    config = json.loads(files.others.get("tokenizer_config.json", "{}"))
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(config.get(key), dict):
            config = config[key] | config
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **named_tokens(config))


def says(role: str, content: Any, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def calling(arguments: Any) -> Message:
    call = {"id": CALL_ID, "type": "function", "function": {"name": NAME, "arguments": arguments}}
    return says("assistant", "", tool_calls=[call])


def is_text_part(part: Any) -> bool:
    return (
        isinstance(part, Mapping)
        and isinstance(part.get("text"), str)
        and part.get("type") in (None, "text", "input_text", "output_text")
    )


def as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


class ChatTemplate:
    """`variables` are the template's own settings, such as `enable_thinking`."""

    def __init__(
        self, applier: Any, source: str, variables: Mapping[str, Any], needs: str | None = None
    ) -> None:
        self._applier, self.source, self._variables = applier, source, variables
        self._beside_probes = {needs: _BESIDE_A_CHAT[needs]} if needs else {}
        self.eos_token: str | None = applier.eos_token
        self.content_form = cache(self._content_form)

    @classmethod
    def of(cls, applier: Any, source: str, variables: Mapping[str, Any]) -> "ChatTemplate":
        """Probes get tools or documents if the template fails, or writes no calls, without them."""

        def shown(template: ChatTemplate) -> tuple[bool, bool]:
            return template.takes_probes, template.arguments_form is not None

        plain = cls(applier, source, variables)
        if all(shown(plain)):
            return plain
        others = (
            cls(applier, source, variables, one) for one in _BESIDE_A_CHAT if one in plain.words
        )
        return max([plain, *others], key=shown)

    def apply(self, messages: list[Message], tools: Any = None, **options: Any) -> str:
        options = {**self._variables, "chat_template": self.source, **options, "tokenize": False}
        try:
            return str(self._applier.apply_chat_template(messages, tools, **options))
        except Exception as error:  # A template can raise anything.
            raise BadConversation(f"the chat template refuses this conversation: {error}") from None

    def apply_to_plain(self, chats: list[list[Message]], source: str) -> list[str | None]:
        """For messages of a role and a text alone; None where the template refuses a chat.

        `apply_chat_template` would copy each chat three times first, to no effect on these, and
        that takes twice as long as the template does. Jinja's `render` would merge its globals
        for each chat, which adds half to a short one's time.
        """
        from transformers.utils.chat_template_utils import _compile_jinja_template

        template = _compile_jinja_template(source)
        variables = dict(template.globals)
        variables |= {"tools": None, "documents": None, "add_generation_prompt": False}
        variables |= {**self._applier.special_tokens_map, **self._variables}
        texts: list[str | None] = []
        for messages in chats:
            try:
                context = template.new_context(variables | {"messages": messages}, shared=True)
                texts.append("".join(template.root_render_func(context)))
            except Exception:
                texts.append(None)
        return texts

    def writing_tags(self, opening: str, closing: str) -> str | None:
        """The source, changed to write these texts at its {% generation %} tags, if it has any."""
        source, tags = _GENERATION_TAG.subn(
            lambda tag: f"{tag[1]} if true %}}{closing if tag[2] else opening}{{% endif {tag[3]}",
            self.source,
        )
        return source if tags else None

    def _tried(self, messages: list[Message], **options: Any) -> str:
        try:
            return self.apply(messages, **self._beside_probes | options)
        except BadConversation:
            return ""

    def probe(self, *messages: Message, **options: Any) -> str:
        """The text of a question and then `messages`, or "" if the template refuses them."""
        chat = [*self._opening, says("user", ASKED), *messages]
        return self._tried([self._in_its_form(one) for one in chat], **options)

    @cached_property
    def takes_probes(self) -> bool:
        """False if it needs what stand-ins lack, such as a field of its own in each message."""
        return bool(self.probe(says("assistant", SAID)))

    def _in_its_form(self, message: Message) -> Message:
        content = message["content"]
        if isinstance(content, str) and self.content_form(message["role"]) == "object":
            return message | {"content": as_parts(content)}
        return message

    @cached_property
    def _opening(self) -> list[Message]:
        """A system turn, for a template that cannot do without."""
        shown = (ASKED in self._tried([says("user", one)]) for one in (ASKED, as_parts(ASKED)))
        return [] if any(shown) else [says("system", "qzrule")]

    def _content_form(self, role: str) -> Form:
        def text_with(content: Any) -> str:
            if role == "user":
                return self._tried([*self._opening, says(role, content)])
            ask = self._in_its_form(says("user", ASKED))
            if role in ("system", "developer"):
                return self._tried([says(role, content), ask])
            call = [] if role == "assistant" else [self._in_its_form(self.call)]
            return self._tried([*self._opening, ask, *call, says(role, content)])

        of_text, of_parts = text_with(SAID), text_with(as_parts(SAID))
        if SAID in of_text:
            return "either" if of_parts == of_text else "text"
        return "object" if SAID in of_parts else "text"

    @cached_property
    def arguments_form(self) -> Form | None:
        """None if the template writes no tool calls."""
        arguments = {"a": VALUE}
        of_object, of_text = (
            self.probe(calling(one)) for one in (arguments, json.dumps(arguments))
        )
        if VALUE in of_object and of_object == of_text:
            return "either"
        if json.dumps(arguments) in of_text and (
            VALUE not in of_object or repr(arguments) in of_object
        ):
            return "text"
        return "object" if NAME in of_object else None

    @cached_property
    def call(self) -> Message:
        arguments = {"a": VALUE}
        return calling(json.dumps(arguments) if self.arguments_form == "text" else arguments)

    @cached_property
    def takes_calls_alone(self) -> bool:
        """Whether a message that calls a tool needs no content, not even an empty one."""
        with_none, with_empty = self.probe(self.call | {"content": None}), self.probe(self.call)
        if with_none == with_empty:
            return True
        # Given none, some templates write "None", and some leave the turn without its end.
        is_cut_off = with_empty.startswith(with_none)
        return not is_cut_off and all(
            with_none.count(word) == with_empty.count(word) for word in ("None", "null")
        )

    @cached_property
    def takes_objects_as_results(self) -> bool:
        return RESULT in self.probe(self.call, says("tool", {"a": RESULT}, tool_call_id=CALL_ID))

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Whether a tool may be a function's schema, without OpenAI's wrapping."""
        return NAME in self.probe(tools=[_FUNCTION | {"name": NAME, "parameters": _SCHEMA}])

    @cached_property
    def _syntax(self) -> Any:
        import jinja2

        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        try:
            return environment.parse(self.writing_tags("", "") or self.source)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(
                f"the chat template is not valid Jinja: line {error.lineno}: {error.message}"
            ) from None

    @cached_property
    def words(self) -> frozenset[str]:
        """Every variable, attribute and string in the template's code: all that it can read."""
        return frozenset(_words_in(self._syntax))

    @cached_property
    def roles(self) -> frozenset[str]:
        """The strings that it compares a role with, among others."""
        from jinja2 import nodes

        compared = (set(_words_in(node)) for node in self._syntax.find_all(nodes.Compare))
        return frozenset().union(*(words for words in compared if "role" in words))


def _words_in(syntax: Any) -> Iterator[str]:
    from jinja2 import nodes

    for node in syntax.find_all((nodes.Name, nodes.Getattr, nodes.Const)):
        word = getattr(node, "name", None) or getattr(node, "attr", None) or node.value
        if isinstance(word, str):
            yield word
