"""The OpenAPI description as a page. FastAPI's own would load its scripts from the network."""

import json
from html import escape
from typing import Any

START = """<!doctype html><html lang="en"><meta charset="utf-8"><title>bothways: routes</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">
<link rel="stylesheet" href="/page.css"><main class="reference"><h1>Routes</h1>
<p>From <a href="/openapi.json">openapi.json</a>. Try them in the <a href="/">playground</a>.</p>"""
BOUNDS = {"minimum": "from", "maximum": "up to", "maxLength": "characters: up to", "maxItems": "items: up to"}


def reference(description: dict[str, Any]) -> str:
    parts, schemas = [START], description["components"]["schemas"]
    for path, methods in description["paths"].items():
        for method, route in methods.items():
            parts.append(
                f"<h2>{method.upper()} {escape(path)}</h2><p>{escape(route.get('description', ''))}</p>"
            )
            if "requestBody" in route:
                body = route["requestBody"]["content"]["application/json"]["schema"]
                name = body["$ref"].rpartition("/")[2]
                rows = "".join(_row(*field) for field in schemas[name]["properties"].items())
                parts.append(f"<table><tr><th>field<th>takes<th>default{rows}</table>")
    return "".join([*parts, "</main></html>"])


def _row(name: str, field: dict[str, Any]) -> str:
    kinds = (_kind(one) for one in field.get("anyOf", [field]) if one.get("type") != "null")
    takes = ". ".join(filter(None, [" or ".join(kinds), field.get("description")]))
    default = json.dumps(field["default"]) if "default" in field else ""
    return "<tr>" + "".join(f"<td>{escape(cell)}" for cell in (name, takes, default))


def _kind(schema: dict[str, Any]) -> str:
    bounds = [
        f"{words} {schema[key]:,.0f}" for key, words in BOUNDS.items() if abs(schema.get(key, 1e9)) < 1e9
    ]
    return ", ".join(schema.get("enum") or [schema.get("type", "anything"), *bounds])
