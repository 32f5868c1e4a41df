"""Reporting a lasting state once, when it starts."""

from collections.abc import Collection, Hashable


class OnceSet[K: Hashable]:
    """The tokens that have been reported, for each key."""

    def __init__(self, limit: int | None = None) -> None:
        """With `limit`, a key takes no more than that many tokens."""
        self._limit = limit
        self._tokens: dict[K, set[Hashable]] = {}

    def __contains__(self, key: K) -> bool:
        return key in self._tokens

    def add(self, key: K, token: Hashable) -> bool:
        """Return whether `token` is new for `key`, and should therefore be reported."""
        tokens = self._tokens.setdefault(key, set())
        if token in tokens or len(tokens) == self._limit:
            return False
        tokens.add(token)
        return True

    def retain(self, key: K, tokens: Collection[Hashable]) -> None:
        """Forget the other tokens of `key`, so that they are reported again if they recur."""
        if remaining := self._tokens.pop(key, set()).intersection(tokens):
            self._tokens[key] = remaining

    def clear(self, key: K) -> None:
        self._tokens.pop(key, None)
