import signal

import pytest

from tokenmill.cli import answers

EXACT = ("--device", "cpu", "--dtype", "float32", "--temperature", 0)


@pytest.fixture
def chat(tokenmill, tiny):
    def run(lines, *flags, max_tokens=6, typed=False):
        stdin = "".join(line + "\n" for line in lines).encode()
        flags = (*EXACT, "--max-tokens", max_tokens, *flags)
        return tokenmill("chat", tiny, *flags, stdin=stdin, typed=typed)

    return run


def test_replies_see_the_history_until_it_is_cleared(chat, greedy):
    code, out, _ = chat(["One", "", "Two", "/clear", "Three", "/exit", "Four"], "--system", "S")
    first = greedy("<s>S<u>One<a>", 6)
    second = greedy(f"<s>S<u>One<a>{first}<u>Two<a>", 6)
    assert (code, out.splitlines()) == (0, [first, second, greedy("<s>S<u>Three<a>", 6)])


def test_a_full_context_forgets_the_oldest_exchange_but_not_the_system_message(chat, greedy):
    _, out, err = chat(["One", "Two", "Six"], "--system", "S", "--max-model-len", 40)
    _, second, third = out.splitlines()
    assert third == greedy(f"<s>S<u>Two<a>{second}<u>Six<a>", 6)
    assert err.count("forgetting the 2 oldest messages") == 1


def test_an_overlong_message_is_refused_and_the_history_stays(chat, greedy):
    outcome = chat(["One", "long" * 20, "Two"], "--max-model-len", 64)
    first, second = outcome.out.splitlines()
    assert second == greedy(f"<u>One<a>{first}<u>Two<a>", 6)
    assert (outcome.code, len(outcome.errors)) == (1, 1)


def test_ctrl_c_stops_a_reply_and_ctrl_d_leaves(chat, greedy, monkeypatch):
    show = answers.show

    def show_then_interrupt(text):
        show(text)
        monkeypatch.setattr(answers, "show", show)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(answers, "show", show_then_interrupt)
    code, out, err = chat(["One", "Two"], max_tokens=30, typed=True)
    first, second, _ = (line.removeprefix(">>> ") for line in out.split("\n"))
    assert greedy("<u>One<a>", 30).startswith(first)
    assert second == greedy(f"<u>One<a>{first}<u>Two<a>", 30)
    assert (code, err.count("tokens/s")) == (0, 1)


def test_a_models_control_characters_are_defused_on_a_terminal_only(capsys, monkeypatch):
    answers.show("a\x1b[2J\n")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    answers.show("a\x1b[2J\n")
    assert capsys.readouterr().out == "a\x1b[2J\na\\x1b[2J\n"
