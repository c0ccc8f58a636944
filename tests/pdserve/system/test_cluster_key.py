import pytest

from pdserve.errors import StartupError
from pdserve.handover.control.auth import CHALLENGE_LIFETIME_SECONDS, ChallengeVerifier, authorization_header
from pdserve.system.cluster_key import CLUSTER_KEY_VARIABLE, read_keys

NEW, OLD = "n" * 32, "o" * 32


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "text",
    [
        f"{NEW}\n{OLD}",
        f"\r\n {NEW}\t\r\n\r\n{OLD}\r\n",
        f"{NEW}, {OLD},{NEW}\r",
        f"# the keys, new first\n{NEW}  # since May\n{OLD}",
        f'export {CLUSTER_KEY_VARIABLE}="{NEW},{OLD}"\n',
    ],
)
def test_a_key_file_works_as_people_save_it_and_wins_over_the_variable(tmp_path, monkeypatch, encoding, text):
    monkeypatch.setenv(CLUSTER_KEY_VARIABLE, "another")
    (tmp_path / "key").write_bytes(text.encode(encoding))
    assert read_keys(str(tmp_path / "key")) == (NEW.encode(), OLD.encode())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"# none\r\n", "no key"),
        (b"one six", "one word"),
        (b"one\ntwo\nsix", "3 keys"),
        (b"\xff\1", "not UTF-8"),
        ("six".encode("utf-16"), "not UTF-8"),
        (b"on\0e", "plain text"),
        (b"one" * 2000, "over"),
    ],
)
def test_a_file_that_is_no_key_is_refused_without_quoting_it(tmp_path, content, cause):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(StartupError, match=cause) as caught:
        read_keys(str(tmp_path / "key"))
    assert "six" not in str(caught.value)


def test_an_empty_variable_is_a_mistake_and_a_short_key_a_warning(monkeypatch, caplog):
    monkeypatch.setenv(CLUSTER_KEY_VARIABLE, "")
    with pytest.raises(StartupError, match=CLUSTER_KEY_VARIABLE):
        read_keys(None)
    monkeypatch.setenv(CLUSTER_KEY_VARIABLE, "short")
    assert (read_keys(None), "can be guessed" in caplog.text) == ((b"short",), True)


def test_a_challenge_expires_is_its_servers_own_and_is_never_accepted_twice():
    keys = (NEW.encode(),)
    doorman, restarted = ChallengeVerifier(keys), ChallengeVerifier(keys)
    used, unused = (authorization_header(keys, doorman.challenge(0), "GET", "/") for _ in range(2))
    assert not restarted.admits(used, "GET", "/", b"", 1)
    assert doorman.admits(used, "GET", "/", b"", 1)
    assert not any(doorman.admits(used, "GET", "/", b"", now) for now in range(1, 3 * CHALLENGE_LIFETIME_SECONDS))
    assert not doorman.admits(unused, "GET", "/", b"", CHALLENGE_LIFETIME_SECONDS)
    assert not doorman._spent
