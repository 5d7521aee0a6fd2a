"""Which shard indexes publish and diff accept."""

import json

from checkpoints import Case, model, safetensors

BOM = b"\xef\xbb\xbf"
INDEX = "model.safetensors.index.json"
A, B = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
SHARDS = {file: safetensors({name: model(0)["norm"]}) for name, file in {"a": A, "é": B}.items()}


def index(weight_map=None, **options):
    weight_map = {"a": A, "é": B} if weight_map is None else weight_map
    return json.dumps(
        {"metadata": {"total_size": 72}, "weight_map": weight_map}, **options
    ).encode()


class Indexes(Case):
    def test_a_damaged_index_is_refused(self):
        self.write("old", SHARDS)
        for text, says in [
            (b"", "not an index"),
            (index()[:-9], "not an index"),
            (index() + b"\0", "not an index"),
            (index().decode().encode("utf-16"), "not an index"),
            (BOM + index({"a": A, "é": "other.safetensors"}), "is missing"),
            (b"[" * 1000, "too deep"),
            (b"[]", "no weight_map"),
            (index({}), "no weight_map"),
            (index([A, B]), "no weight_map"),
            (index({"a": A, "é": None}), "no file name"),
            (index({"a": A, "é": B + "\0"}), "no file name"),
            (index({"a": A, "é": "other.safetensors"}), "is missing"),
            (index({"a": A, "é": f"../old/{B}"}), "is missing"),
            (index({"a": B, "é": A}), "which lacks it"),
            (index({"a": A, "é": B, "c": B}), 'tensor "c"'),
            (index({"a": A}), "names no tensor of the shard"),
        ]:
            for files in (SHARDS | {INDEX: text}, SHARDS | {"unet": SHARDS | {INDEX: text}}):
                self.rewrite("new", files)
                self.run_command("publish", "chain", "new", status=5, says=says)
            self.run_command("diff", "old", "new", "-o", "patch", status=5, says=says)
        self.assertEqual({path.name for path in self.root.iterdir()}, {"old", "new"})

    def test_an_index_is_sent_as_it_was_saved(self):
        for text in [
            index(indent=2, ensure_ascii=False).replace(b"\n", b"\r\n") + b"\r\n",
            index().replace(b"72", b"[NaN, -Infinity, %d]" % 10**30),
            BOM + index(),
            index({"a": f"./{A}", "é": B}),
        ]:
            self.publish_files(SHARDS | {INDEX: text, "unet": SHARDS | {INDEX: text}})
            self.run_command("pull", "chain", "worker")
            self.assertEqual(self.read("worker"), self.read("trainer"))
