"""Who a browser is. The dashboard has no rights of its own: each session calls with its token."""

import dataclasses
import secrets
import threading
import time
from dataclasses import dataclass, field

from muster.client import Client
from muster.errors import Denied
from muster.live.lab import Lab
from muster_proto.rpc.tokens import BadToken, Token

LASTS_S = 30 * 24 * 3600
# The oldest gives way.
MAX_FOR_A_USER = 20


def _secret() -> str:
    return secrets.token_urlsafe(32)


def is_same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


@dataclass(frozen=True)
class Session:
    lab: Lab
    # Empty unless they have signed in.
    user: str = ""
    # For the cookie, and for forms. A page holds only the second.
    key: str = field(default_factory=_secret, repr=False)
    form_key: str = field(default_factory=_secret, repr=False)
    began_at: float = field(default_factory=time.monotonic)


class OnePerson:
    """Whoever has the secret in the printed URL is the account that started the dashboard."""

    def __init__(self, lab: Lab) -> None:
        self.session = Session(lab)

    def find(self, key: str) -> Session | None:
        return self.session if is_same(key, self.session.key) else None


class WholeLab:
    """Each person signs in. Their token stays in this process's memory."""

    def __init__(self, coordinator: str) -> None:
        self._coordinator = coordinator
        self._sessions: dict[str, Session] = {}
        self._changing = threading.Lock()

    def find(self, key: str) -> Session | None:
        session = self._sessions.get(key)
        return session if session and time.monotonic() - session.began_at < LASTS_S else None

    def sign_in(self, pasted: str) -> Session:
        """Raises MusterError."""
        try:
            token = Token.decode(pasted, "user")
        except BadToken as error:
            raise Denied(str(error)) from error
        # Anyone can write a token, so its addresses must not say whom this process calls.
        client = Client(dataclasses.replace(token, addresses=(self._coordinator,)).encode())
        session = Session(Lab(client, own=False), client.look().user)
        with self._changing:
            self._sessions[session.key] = session
            own = [one for one in self._sessions.values() if one.user == session.user]
        for old in own[:-MAX_FOR_A_USER]:
            self.sign_out(old)
        return session

    def sign_out(self, session: Session) -> None:
        with self._changing:
            self._sessions.pop(session.key, None)
