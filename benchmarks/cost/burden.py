"""A plugin that makes picks dear, so that the picker runs out of time before Envoy and the clients do."""

import time

import epp

SECONDS = 0.01


class Burden(epp.Validator):
    def validate(self, request: epp.Request) -> None:
        until = time.thread_time() + SECONDS
        while time.thread_time() < until:
            pass
