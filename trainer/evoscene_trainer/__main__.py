from evoscene_trainer.cli import app

app(prog_name="evoscene-train")
