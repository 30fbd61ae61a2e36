from app.server import create_app
from benchmarks.route_cases import ADMINISTRATIVE, BY_SERVER, SECOND_PATHS


def test_every_route_has_a_row(hermes):
    routes = [
        route
        for route in create_app(hermes.core.service).routes
        if route.path not in ("/docs", "/openapi.json")
    ]
    served = {
        f"{method} {route.path}"
        for route in routes
        for method in route.methods - {"HEAD"}
        if route.path not in ADMINISTRATIVE | SECOND_PATHS
    }
    assert served == {name.partition(",")[0] for cases in BY_SERVER.values() for name in cases}
