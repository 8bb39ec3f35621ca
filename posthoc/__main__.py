from posthoc.cli import app

app(prog_name="posthoc")
