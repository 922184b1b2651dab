"""`muster dashboard`: pages rendered here, and kept up to date by server-sent events.

To add a page, write a `Page` in `pages/` and its template in `templates/`, and list it in
`pages/__init__.py`. Its address, sign-in, live updates, errors and the checks on its actions then
need no code.
"""
