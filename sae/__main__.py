from sae.cli import app

app(prog_name="sae")
