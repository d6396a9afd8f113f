"""Results, and their presentation as tables, figures and an HTML page.

Each of these imports only those before it: `summary`, `text`, `figures`, `output_errors`,
`result`, `loading`, `overlay`, `sweep`. Matplotlib is imported only when something is drawn.
"""
