"""Candidates from a language model."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from random import Random

from burnish.explore import lessons, restrictions
from burnish.explore.chat import CHARACTERS_PER_TOKEN, Chat, UnansweredError
from burnish.explore.history import History
from burnish.explore.languages import Assembler
from burnish.explore.moves import Budget, ExhaustedError, Proposal, Request
from burnish.explore.proposers import prompts
from burnish.store.memory import Memory

_LEAST_REPLY_TOKENS = 256
_MOST_BANNED = 20
_THINKING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)


class LanguageModel:
    def __init__(self, chat: Chat, assembler: Assembler, languages: Sequence[str], memory: Memory | None) -> None:
        self._chat, self._assembler, self._memory = chat, assembler, memory
        self._instructions = {language: assembler.instructions(language) for language in languages}

    def __call__(self, request: Request, history: History, left: Budget, random: Random) -> Proposal:
        subject, memory, language = self._assembler.subject, self._memory, self._language(request, random)
        advice, shown = lessons.retrieve(memory, subject, random) if memory else ([], {})
        banned = restrictions.banned_names(memory, subject)[-_MOST_BANNED:] if memory else []
        instructions = self._instructions[language] + f"\n{prompts.SETTINGS}" * (language != "schedule")
        prompt = prompts.prompt(subject.statement, self._compiled, instructions, request, history, advice, banned)
        room = left.tokens - len(prompts.SYSTEM + prompt) // CHARACTERS_PER_TOKEN
        if room < min(_LEAST_REPLY_TOKENS, self._chat.endpoint.reply_tokens):
            raise ExhaustedError("the budget of tokens has no room for another request")
        most_tokens = int(min(room, self._chat.endpoint.reply_tokens))
        try:
            reply = self._chat.ask(prompts.SYSTEM, prompt, most_tokens, left.seconds)
        except UnansweredError as error:
            return Proposal(status="unanswered", reason=str(error))
        text = _THINKING.sub("", reply.text)
        proposal = self._assembler.from_reply(text)
        if reply.cut_off and (text.count("```") % 2 or not proposal.source):
            proposal = Proposal(status="refused", reason=f"the reply was cut off at {most_tokens} tokens")
        guidance = _line(text, "Guidance") if request.revise_guidance else ""
        return replace(proposal, idea=_line(text, "Idea"), guidance=guidance, lessons=shown, tokens=reply.tokens)

    def _language(self, request: Request, random: Random) -> str:
        """A small change keeps the language of its parent, if that is among those asked for."""
        if request.move in ("edit", "repair", "cross") and request.parents[0].language in self._instructions:
            return request.parents[0].language
        return random.choice(list(self._instructions))

    @cached_property
    def _compiled(self) -> str:
        return self._assembler.subject.compiled_source()


def _line(text: str, label: str) -> str:
    found = re.search(rf"^[\s*#`]*{label}[*`]*:[*`]* *(.+)", text, re.MULTILINE | re.IGNORECASE)
    return found[1].strip().rstrip(".")[:300] if found else ""
