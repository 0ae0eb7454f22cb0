"""Options that save memory must leave every bit of a run as it was."""

from support import DEVICE, Case, log_of, weights_of


class Memory(Case):
    def setUp(self):
        super().setUp()
        (self.folder / "text").write_bytes(bytes(range(251)) * 20)
        self.options = {"model": "tiny", "data": self.folder / "text", "dtype": "bf16", "batch": 4, "seq": 64}
        self.options |= {"deterministic": True, "schedule": "constant", "clip": 0}

    def test_a_limit_is_kept_by_recomputing(self):
        roomy = self.train(steps=3, **self.options)
        limit = log_of(roomy)[-1]["peak_bytes"] - 1
        tight = self.train(steps=3, memory_limit=limit, offload=0, **self.options)
        self.assertLessEqual(log_of(tight)[-1]["peak_bytes"], limit)
        self.assertEqual(weights_of(tight), weights_of(roomy))

    def test_streamed_and_resident_moments_give_the_same_bits(self):
        if DEVICE == "cpu":
            self.refuse(["--offload", "cuda"], "train", out=self.folder / "run", offload=1, **self.options)
            return
        for variant in ({}, {"portable": True}, {"clip": 1}):
            options = self.options | variant
            resident = self.train(steps=6, **options)
            streamed = self.train(steps=3, offload=1, **options)
            self.assertLess(log_of(streamed)[-1]["peak_bytes"], log_of(resident)[-1]["peak_bytes"])
            self.train(out=streamed, steps=6, offload=0.5, resume=True, **options)
            self.assertEqual(weights_of(streamed), weights_of(resident))
