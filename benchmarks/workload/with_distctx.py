import distctx
from benchmarks.workload import job


def train(ctx):
    model, optimizer = job.build()
    engine = ctx.prepare(model, optimizer)
    loader = ctx.loader(job.Samples(), batch_size=job.BATCH, train=True, shuffle=False)
    checkpoints = ctx.checkpoints(job.FOLDER / "run", {"engine": engine, "loader": loader}, keep=2)
    checkpoints.restore()
    for _ in loader.epochs(1):
        for batch in loader:
            step = engine.updates + 1
            job.begin(step)
            engine.backward(job.loss_of(engine, batch))
            engine.step()
            job.end(step)
            if step % job.SAVE_EVERY == 0 if job.SAVE_EVERY else checkpoints.due():
                checkpoints.save(step, background=True)
    job.keep(model)


distctx.run(train, max_restarts=job.SETTINGS["restarts_in_process"])
