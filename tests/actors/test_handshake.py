"""The one handshake of links, pulls and ranks."""

import pytest

from actors_engine.actors.handshake import CHALLENGE_BYTES, CallerHandshake, ListenerHandshake


def ends(secret="secret", purpose="pull"):
    return ListenerHandshake("secret", "pull"), CallerHandshake(secret, purpose)


def test_two_ends_with_one_secret_accept_each_other_and_only_the_signed_payloads():
    listener, caller = ends()
    response = caller.response(listener.challenge, b"request")
    assert not listener.accepts(response, b"another request")
    assert listener.accepts(response, b"request")
    assert caller.accepts(listener.confirmation(b"reply"), b"reply")
    assert not caller.accepts(listener.confirmation(b"reply"), b"another reply")


@pytest.mark.parametrize("difference", [{"secret": "another"}, {"purpose": "rank"}])
def test_neither_end_accepts_another_secret_or_purpose(difference):
    listener, caller = ends(**difference)
    assert not listener.accepts(caller.response(listener.challenge))
    assert not caller.accepts(listener.confirmation())


def test_the_messages_of_one_connection_are_of_no_use_on_another():
    listener, caller = ends()
    response = caller.response(listener.challenge)
    assert listener.accepts(response)
    later_listener, later_caller = ends()
    assert not later_listener.accepts(response)
    later_caller.response(listener.challenge)
    assert not later_caller.accepts(listener.confirmation())


def test_a_callers_signature_does_not_pass_for_a_listeners():
    _, first = ends()
    _, second = ends()
    first.response(second.challenge)
    assert not first.accepts(second.response(first.challenge)[:-CHALLENGE_BYTES])
