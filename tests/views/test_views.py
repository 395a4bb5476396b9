import socket

import numpy as np
import pytest
import torch

from interp import InterpError
from interp.views import attention_view, script, token_view
from tests.browser import opened

TOKENS = ["<s>", "</script><b>", "&amp;", "it's", '"é"', "<!--", "\\n"]
PATTERNS = np.stack([np.eye(7), np.tri(7) / np.arange(1, 8)[:, None]])


def test_views_draw_offline_side_by_side_with_tokens_as_text(tmp_path):
    heads = attention_view(TOKENS, PATTERNS, names=["<i>one", "two"], title="<u>heads</u>")
    unit = token_view(TOKENS, torch.arange(7.0, requires_grad=True) - 3, title="unit")
    page = f'<meta charset="utf-8">{heads.html}{heads._repr_html_()}{unit.markup}{script()}<p id="after">end</p>'
    (tmp_path / "page.html").write_text(page, encoding="utf-8")
    with opened(tmp_path / "page.html") as visit:
        assert visit.drawn_views() == 3
        assert visit.page.locator("canvas").count() == 6
        assert {f"{token} ({index})" for index, token in enumerate(TOKENS)} <= set(visit.canvas_text())
        assert visit.page.locator(".colored-tokens").inner_text().replace("\n", "") == "".join(TOKENS)
        assert visit.page.locator("s, i, u, [data-component] b").count() == 0
        assert visit.page.locator("body > #after").inner_text() == "end"
        assert visit.errors == visit.requests == []


def test_a_saved_view_draws_and_is_not_overwritten(tmp_path):
    view = attention_view(TOKENS, PATTERNS, title="</title>heads")
    view.save(tmp_path / "view.html")
    with pytest.raises(InterpError, match="already exists"):
        view.save(tmp_path / "view.html")
    with opened(tmp_path / "view.html") as visit:
        assert (visit.drawn_views(), visit.page.title()) == (1, "</title>heads")
        assert visit.errors == visit.requests == []


def test_displaying_opens_no_socket(monkeypatch):
    calls = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments: calls.append(arguments) or [])
    script.cache_clear()
    assert "ColoredTokens" in token_view(["a"], [0], title="")._repr_html_()
    assert calls == []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: token_view(["a", "b"], [1], title=""), "2 tokens"),
        (lambda: token_view(["a"], [np.nan], title=""), "NaN"),
        (lambda: token_view("ab", [1, 2], title=""), "list of strings"),
        (lambda: token_view(["a"], ["high"], title=""), "array of numbers"),
        (lambda: attention_view(TOKENS, PATTERNS[0], title=""), r"\(head, 7, 7\)"),
        (lambda: attention_view(TOKENS, PATTERNS, names=["one"], title=""), "2 heads but 1 names"),
        (lambda: attention_view(["a"] * 1001, np.zeros((1, 1001, 1001)), title=""), "fewer heads"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(InterpError, match=message):
        make()
