"""What the files for nginx have in common."""

from collections.abc import Sequence


def real_ip_note(proxies: Sequence[str]) -> list[str]:
    """In comments, because nginx refuses a second `real_ip_header` in one block."""
    whose = "These are the proxies that the limiters trust." if proxies else "Put in that proxy's address."
    lines = [
        "Behind a proxy or a CDN, `deny` sees the proxy and denies nobody, unless nginx has the lines below.",
        f"{whose} Name the header that is set for you.",
        *(f"  set_real_ip_from {proxy};" for proxy in proxies or ["192.0.2.1"]),
        "  real_ip_header X-Forwarded-For;",
        "  real_ip_recursive on;",
    ]
    return list(map(comment, lines))


def comment(text: str) -> str:
    return "# " + text.encode("unicode_escape").decode()[:400]
