"""The schemas of a request's tools, and the form in which a template gets each."""
