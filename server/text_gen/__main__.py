from text_gen.cli import app

app(prog_name="text-gen-server")
