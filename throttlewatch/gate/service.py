"""Who may call the gate, and where each call goes."""

import hmac

from throttlewatch.gate import PROXIES, TOKEN_VARIABLE
from throttlewatch.gate.adapter import GateAdapter
from throttlewatch.gate.api import GateApi
from throttlewatch.gate.connection import Answer, Call, error, json_answer
from throttlewatch.gate.proxies import admitted, answer_proxy
from throttlewatch.limiter import Limiter

_ADD_A_USER = "have a trusted proxy name the user in `identity.user_header`, or give `user` in a JSON call to the gate"


class Gate:
    """With a `token`, every call but for `/healthz` must bring it."""

    def __init__(self, limiter: Limiter, token: str, api_only: bool) -> None:
        limiter.engine.misconfigurations.add_a_user = _ADD_A_USER
        self._adapter = GateAdapter(None, limiter, None, None)
        self._api = GateApi(limiter, self._adapter, not api_only)
        self._token, self._proxies = token.encode(), () if api_only else {name.encode() for name in PROXIES}

    async def answer(self, call: Call) -> Answer:
        """The target is not normalized, so the caller's path that Envoy appends to it leads nowhere else."""
        _, first, second, *_ = (call.target + b"//").split(b"/", 3)
        is_proxy = first in self._proxies
        if first == b"healthz":
            return json_answer(200, {"status": "ok"})
        if not is_proxy and first != b"v1":
            return error(404, "no such path" if self._proxies else "this gate runs with --api-only")
        if self._token and not self._has_token(call, is_proxy):
            self._adapter.say_once(f"A call was refused, as its token is not this gate's {TOKEN_VARIABLE}.")
            return error(401, "the gate's token is wrong or missing")
        try:
            if is_proxy:
                return await answer_proxy(self._adapter, call, first, second)
            return await self._api.answer(call, second)
        except Exception as cause:
            self._adapter.say_once(f"A call failed with {type(cause).__name__}. Proxies' requests are admitted.", True)
            return admitted(first, []) if is_proxy else error(500, "the gate has failed; its log says why")

    def _has_token(self, call: Call, is_proxy: bool) -> bool:
        """A proxy's `Authorization` is the caller's."""
        given = call.headers.get(b"throttlewatch-token" if is_proxy else b"authorization") or [b""]
        return hmac.compare_digest(given[-1].rpartition(b" ")[2], self._token)
