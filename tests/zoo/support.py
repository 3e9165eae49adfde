"""Small models with random weights, and a stand-in for the hub."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
PICTURES = {"image_size": 64, "patch_size": 16}


def tiny_transformer(kind, folder):
    """As each kind is published: two classifiers, a bare encoder, and two models with a text tower."""
    import transformers as library

    towers = {"vision_config": SMALL | PICTURES, "text_config": SMALL | {"vocab_size": 8}}
    model = {
        "resnet": lambda: library.ResNetForImageClassification(
            library.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 32], depths=[1, 1, 1], num_labels=5)
        ),
        "vit": lambda: library.ViTForImageClassification(library.ViTConfig(**SMALL, **PICTURES, num_labels=5)),
        "dinov2": lambda: library.Dinov2Model(library.Dinov2Config(**SMALL, **PICTURES)),
        "registers": lambda: library.Dinov2WithRegistersModel(library.Dinov2WithRegistersConfig(**SMALL, **PICTURES)),
        "grey": lambda: library.ViTForImageClassification(library.ViTConfig(**SMALL, **PICTURES, num_channels=1)),
        "clip": lambda: library.CLIPModel(library.CLIPConfig(**towers)),
        "siglip": lambda: library.SiglipModel(library.SiglipConfig(**towers)),
    }[kind]()
    model.save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 64, "width": 64}}
    if kind == "grey":
        processor |= {"image_mean": [0.4], "image_std": [0.3]}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


class StandInHub(ThreadingHTTPServer):
    """`repositories` holds, by name, files by name or else a refusal: a status and the hub's code for the error."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.requests = {}, []
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        repository, _, path = self.path.removeprefix("/").partition("/resolve/")
        name = path.partition("/")[2]
        if name:
            self.server.requests.append((self.command, repository, name))
        files = self.server.repositories.get(repository, (404, "RepoNotFound"))
        if isinstance(files, tuple) or name not in files:
            status, code = files if isinstance(files, tuple) else (404, "EntryNotFound")
            content, headers = b"", {"X-Error-Code": code}
        else:
            status, content = 200, files[name]
            commit = hashlib.sha1(b"".join(files.values())).hexdigest()
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass
