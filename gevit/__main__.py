from gevit.cli import app

app(prog_name="gevit")
