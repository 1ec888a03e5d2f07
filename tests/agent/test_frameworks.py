"""The step clock in real frameworks, on the CPU."""

from tests.agent.harness import exactly, need, program


def accumulated(*steps):
    """Two microbatches to a step."""
    return {step: [2 * step, 2 * step + 1] for step in steps}


def test_lightning_with_accumulation_and_after_exit(start, backend):
    need("lightning")
    source = program("""
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = model

            def training_step(self, batch, index):
                with torchx_prof.range(f"work {index}"):
                    return self.net(batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        trainer = lightning.Trainer(max_steps=9, accumulate_grad_batches=2, barebones=True)
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(60, 4), batch_size=3))
        sys.exit("training went on")
    """)
    rank = start(source, steps="2:4,5:6", layers=r"net\.0", after="exit", **backend)
    rank.release_when_finished().wait()
    assert [trace.work for trace in rank.traces()] == [accumulated(2, 3), accumulated(5)]
    assert len(rank.traces()[0].named(r"backward net\.0")) == 4
    assert rank.sent("exit", "steps") == [6]


def test_hugging_face_trainer_with_accumulation(start, backend):
    need("transformers")
    source = program("""
        import itertools
        import transformers

        class Trainer(transformers.Trainer):
            microbatches = itertools.count()

            def training_step(self, *args, **kwargs):
                with torchx_prof.range(f"work {next(self.microbatches)}"):
                    return super().training_step(*args, **kwargs)

        config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=8, n_positions=8, vocab_size=16)
        arguments = transformers.TrainingArguments(
            "out", max_steps=6, gradient_accumulation_steps=2, per_device_train_batch_size=2,
            gradient_checkpointing=True, use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (24, 8))]
        Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data).train()
    """)
    rank = start(source, steps="2:5", layers=r"h\.\d+$", tensor_stats=["std"], **backend).wait()
    (trace,) = rank.traces()
    assert trace.work == accumulated(2, 3, 4)
    assert len(trace.named(r"backward transformer\.h\.[01]")) == 2 * 6
    # Two microbatches of 2 x 8 x 8, though checkpointing runs each forward twice.
    assert [row["count"] for row in rank.statistics() if row["tensor"] != "weight"] == [256] * (3 * 2 * 2)
    assert rank.sent("exit", "steps") == [6]


def test_deepspeed_zero_with_two_groups_and_accumulation(start, backend):
    need("deepspeed")
    source = program("""
        join_process_group()
        import deepspeed
        # Spares a minute of compiling; gloo does the same work.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

        microbatch = 0
        for stage in (1, 2, 3):
            net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
            optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in net])
            zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
            config = {"train_batch_size": 6, "gradient_accumulation_steps": 2, "zero_optimization": zero}
            engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)
            for _ in range(8):
                with torchx_prof.range(f"work {microbatch}"):
                    engine.backward(engine(torch.randn(3, 4)).sum())
                engine.step()
                microbatch += 1
            assert engine.global_steps == 4
    """)
    env = {"DS_ACCELERATOR": "cpu", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    rank = start(source, steps="1:3,5:7,9:11", layers="^0$", tensor_stats=["max"], env=env, **backend).wait()
    assert [trace.work for trace in rank.traces()] == [accumulated(step, step + 1) for step in (1, 5, 9)]
    assert [len(trace.named(r"forward 0(#\d)?")) for trace in rank.traces()] == [4, 4, 4]
    assert rank.sent("exit", "steps") == [12]
    assert rank.sent("note") == []


def test_megatron_cores_chain_of_optimizers(start, backend):
    need("megatron")
    source = program("""
        join_process_group()
        from megatron.core.optimizer import OptimizerConfig
        from megatron.core.optimizer.optimizer import ChainedOptimizer, FP32Optimizer

        class OnTheCpu(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                kwargs = {key: "cpu" if key == "device" else value for key, value in (kwargs or {}).items()}
                return function(*args, **kwargs)

        config = OptimizerConfig(clip_grad=0.0)
        with OnTheCpu():
            parts = [FP32Optimizer(torch.optim.SGD(model[i].parameters()), config, None) for i in (0, 2)]
            for part in parts:
                part.grad_stats_parallel_group = torch.distributed.group.WORLD
                part.tp_group = torch.distributed.group.WORLD
            chain = ChainedOptimizer(parts)
            for i in range(6):
                work(i)
                assert chain.step()[0]
    """)
    rank = start(source, steps="2:5", **backend).wait()
    assert rank.traces()[0].work == exactly(2, 3, 4)
    assert rank.sent("exit", "steps") == [6]
