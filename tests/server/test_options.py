"""A server with every option set, and the defaults that keep one safe."""

import httpx
import psutil
import pytest

from tests.support.servers import CHAT, COMPLETIONS, HELLO, error_of, serving

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def guarded(model_folder, small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    template = "{{ greeting }}\r\n{{ messages[0].content }}"
    (folder / "template.jinja").write_bytes(template.encode("utf-16"))
    (folder / "server.yaml").write_text("served-model-name: [first, second]\nmax_batch_size: 4")
    flags = [
        *("--extra_llm_api_options", folder / "server.yaml"),
        *("--chat-template", folder / "template.jinja"),
        *("--default-chat-template-kwargs", '{"greeting": "Hi"}'),
        *("--root-path", "/api", "--api-key", "one", "two", "--allowed-origins", f'["{ORIGIN}"]'),
        *("--trust-request-chat-template", "--enable-auto-tool-choice", "--access-log"),
    ]
    with serving(model_folder, *small, *flags, key="one") as server:
        yield server


def test_a_key_guards_everything_but_health(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path != "/health"]
    assert len(routes) >= 10
    routes += [("GET", "/openapi.json"), ("GET", "/absent"), ("GET", "/health/%2e%2e/metrics")]
    with httpx.Client(base_url=guarded.url) as anybody:
        for method, path in routes:
            error_of(anybody.request(method, path), 401)
        assert anybody.get("/health").status_code == anybody.head("/health").status_code == 200
        for header, status in [
            (b"Bearer two", 200),
            (b"bearer one", 200),
            (b"Bearer on", 401),
            (b"Bearer", 401),
            (b"Basic one", 401),
            (b"Bearer \xff", 401),
        ]:
            assert anybody.get("/version", headers={"Authorization": header}).status_code == status


@pytest.mark.slow
def test_the_key_may_come_from_the_environment_and_the_tokenizer_be_left_out(model_folder, small):
    flags = *small, "--skip-tokenizer-init"
    with serving(f"--model={model_folder}", *flags, key="k", TOKENMILL_API_KEY="k") as server:
        error_of(httpx.get(f"{server.url}/v1/models"), 401)
        reply = server.complete([5], return_token_ids=True, logprobs=0, echo=True, max_tokens=2)
        (choice,) = reply["choices"]
        ids = [5, *choice["token_ids"]]
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in ids]
        for path, body in [(CHAT, {"messages": HELLO}), ("/tokenize", {"prompt": "a"})]:
            assert "skip_tokenizer_init" in error_of(server.post(path, **body))


def test_paths_work_with_and_without_the_root_path(guarded):
    assert guarded.http.get("/api/version").json() == guarded.http.get("/version").json()
    assert httpx.get(f"{guarded.url}/api/health").status_code == 200
    error_of(httpx.get(f"{guarded.url}/api/version"), 401)


def test_the_served_names_replace_the_models_own(guarded):
    assert [model.id for model in guarded.client.models.list()] == ["first", "second"]
    assert guarded.complete(model="second")["model"] == "first"
    error_of(guarded.post(COMPLETIONS, prompt="a", model="tiny"), 404)


def test_templates_from_a_file_and_from_a_trusted_request(guarded):
    def prompt(**fields):
        ids = guarded.chat(max_tokens=1, return_token_ids=True, **fields)["prompt_token_ids"]
        return guarded.answer("/detokenize", tokens=ids)["prompt"]

    assert prompt() == "Hi\nhello"
    assert prompt(chat_template_kwargs={"greeting": "Yo"}) == "Yo\nhello"
    assert prompt(chat_template="{{ greeting }}!") == "Hi!"
    assert "template" in error_of(guarded.post(CHAT, messages=HELLO, chat_template="{% if"))


def test_only_allowed_origins_may_call_from_a_browser(guarded, server):
    def allowed(target, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        reply = httpx.options(target.url + CHAT, headers=headers)
        return reply.headers.get("access-control-allow-origin") == origin

    assert allowed(guarded, ORIGIN)
    assert not allowed(guarded, "https://other.example") and not allowed(server, ORIGIN)


def test_prompts_and_keys_are_not_logged(guarded):
    secret = [{"role": "user", "content": "a secret"}]
    guarded.chat(secret, max_tokens=2)
    guarded.post(CHAT, messages=secret, guided_regex="(a secret")
    guarded.post(CHAT, messages=secret, stop="broken text", max_tokens=2)
    assert f"POST {CHAT}" in guarded.log and "ZeroDivisionError" in guarded.log
    assert "secret" not in guarded.log and "Bearer" not in guarded.log


def test_one_loopback_port_is_all_that_listens(server):
    parent = psutil.Process(server.process.pid)
    listening = [
        tuple(connection.laddr)
        for process in (parent, server.engine)
        for connection in process.net_connections("all")
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listening == [("127.0.0.1", server.address[1])]
