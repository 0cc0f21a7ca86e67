site_name: fxquant
site_description: A quantization compiler for PyTorch
site_dir: build/site
# So that the pages also open as plain files, with no server.
use_directory_urls: false

theme:
  name: readthedocs
  # It would come from a CDN. Pygments colours the code when the site is built.
  highlightjs: false
  navigation_depth: 2
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            # A class shows the members that api.md lists for it.
            members: false
            inherited_members: true

nav:
  - Start:
      - Five-minute start: index.md
      - Glossary: glossary.md
      - Coming from Quark: quark.md
      - Coming from PT2E: pt2e.md
  - Choosing:
      - Which scheme?: schemes.md
      - Is it good enough?: quality.md
      - Evaluation: evaluation.md
      - Inspection and mixed precision: inspection.md
  - Quantizing:
      - From Python: usage.md
      - From the command line: cli.md
      - Calibration data: data.md
      - Data files: data-files.md
      - Quantization-aware training: training.md
      - Large models: large-models.md
      - Pictures and sound: multimodal.md
      - Recurrent models: recurrences.md
      - Models that do not trace whole: regions.md
      - ONNX files: onnx-input.md
  - Libraries:
      - transformers: transformers.md
      - The Hugging Face hub: hub.md
      - sentence-transformers: sentence-transformers.md
      - peft: peft.md
      - timm: timm.md
      - diffusers: diffusers.md
  - Running:
      - On a CPU: speed.md
      - On a GPU: gpu.md
      - With torch.compile: compile.md
  - Exporting:
      - Overview: exports.md
      - GGUF types: gguf.md
      - Models in GGUF: gguf-models.md
      - vLLM: vllm.md
      - Checkpoints: checkpoints.md
      - GPTQ: gptq.md
      - MLX: mlx.md
      - ONNX: onnx.md
      - optimum and onnxruntime-genai: onnx-libraries.md
      - TensorRT: onnx-tensorrt.md
      - NPUs: onnx-npu.md
      - ExecuTorch and AOTInductor: torch-export.md
  - Reference:
      - Python API: api.md
      - Configuration: configuration.md
      - Algorithms: algorithms.md
      - Guarantees: guarantees.md
      - The saved format: saved-format.md
      - Supported architectures: architectures.md
      - Vision models: vision-models.md
      - Rewrites by architecture: rewrites.md
      - Operators: operators.md
      - Benchmarks: benchmarks.md
  - For contributors:
      - Contributing: contributing.md
      - How it works: architecture.md
      - Kernels: kernels.md
