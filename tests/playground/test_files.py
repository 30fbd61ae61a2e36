import re

import pytest


def test_the_page_and_all_that_it_names_are_served_under_a_strict_policy(hermes):
    page = hermes.http.get("/")
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    names = re.findall(r'(?:href|src)="(.*?)"', page.text)
    assert "playground/main.js" in names
    for response in (page, *(hermes.http.get(f"/{name}") for name in names)):
        assert response.status_code == 200
        assert response.headers["content-security-policy"].startswith("default-src 'none';")
        assert "unsafe" not in response.headers["content-security-policy"]


@pytest.mark.parametrize("name", ["missing.js", "index.html", "..%2Fserver.py", "%2E%2E", "%00"])
def test_nothing_else_is_served(hermes, name):
    response = hermes.http.get(f"/playground/{name}")
    assert (response.status_code, response.json()["error"]["code"]) == (404, "unknown_route")
