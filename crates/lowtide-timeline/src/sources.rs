//! Whose code a file holds, as far as its path tells.

/// `torch.profiler` cuts the front off paths, so there a library is known only by its name.
const LIBRARIES: [&str; 21] = [
    "accelerate",
    "bitsandbytes",
    "deepspeed",
    "diffusers",
    "einops",
    "flash_attn",
    "liger_kernel",
    "lightning",
    "lightning_fabric",
    "open_clip",
    "peft",
    "pytorch_lightning",
    "sentence_transformers",
    "timm",
    "torchao",
    "torchvision",
    "transformers",
    "triton",
    "trl",
    "unsloth",
    "xformers",
];

/// Who wrote a file. Of the frames of a stack, the innermost of the latest variant is blamed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Author {
    /// PyTorch, lowtide or Python itself, or code that they generate.
    Framework,
    /// Any other installed or downloaded package.
    Library,
    /// The user.
    User,
}

impl Author {
    /// The author of the file at `path`, which may be from any system.
    pub fn of(path: &str) -> Author {
        let parts: Vec<_> = path.split(['/', '\\']).collect();
        let Some((file, folders)) = parts.split_last() else { return Author::User };
        let installed =
            folders.iter().rposition(|it| matches!(*it, "site-packages" | "dist-packages"));
        let package = parts[installed.map_or(0, |at| at + 1)];
        let is_pythons = |pair: &[&str]| match pair {
            ["lib" | "lib64", version] => version.starts_with("python3"),
            [home, "Lib"] => home.starts_with("Python3"),
            _ => false,
        };
        let is_generated = ["<frozen ", "<eval_with_key>"].iter().any(|it| path.starts_with(it))
            || folders.iter().any(|it| it.starts_with("torchinductor_"));
        let is_downloaded = folders.contains(&"transformers_modules")
            || folders.contains(&"diffusers_modules")
            || folders.windows(2).any(|pair| pair == ["torch", "hub"]);
        let is_clone = |at: usize| {
            let (name, above) = (folders[at], &folders[..at]);
            let repository = above.strip_suffix(&["src"]).unwrap_or(above).last();
            LIBRARIES.contains(&name) && repository.is_some_and(|it| it.ends_with(name))
        };
        let is_clone = (0..folders.len()).any(is_clone);
        // Such as `bin/accelerate`, which is the outermost frame of all that it runs.
        let is_launcher = folders.last() == Some(&"bin") && !file.contains('.');
        match package {
            "torch" | "lowtide" => Author::Framework,
            _ if installed.is_some() => Author::Library,
            _ if is_generated || *file == "contextlib.py" => Author::Framework,
            _ if folders.windows(2).any(is_pythons) || is_launcher => Author::Framework,
            _ if is_downloaded || is_clone || path == "<string>" => Author::Library,
            _ if LIBRARIES.contains(&package) => Author::Library,
            _ => Author::User,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Author::{self, *};

    #[test]
    fn a_path_tells_its_author() {
        for (path, author) in [
            ("/env/lib/python3.12/site-packages/torch/nn/functional.py", Framework),
            ("torch/nn/functional.py", Framework),
            ("/usr/lib/python3.12/threading.py", Framework),
            (r"C:\Python312\Lib\runpy.py", Framework),
            ("/env/bin/accelerate", Framework),
            ("/tmp/torchinductor_me/ab/cab.py", Framework),
            ("/env/lib/python3.12/site-packages/einops/_backends.py", Library),
            ("/usr/lib/python3/dist-packages/six.py", Library),
            (r"C:\env\Lib\site-packages\peft\lora.py", Library),
            ("/home/me/.cache/huggingface/modules/transformers_modules/a/model.py", Library),
            ("transformers/trainer.py", Library),
            ("/home/me/transformers/src/transformers/trainer.py", Library),
            ("/home/me/matcher/src/lightning/data.py", User),
            ("/home/me/transformers/train.py", User),
            ("/home/me/torch/bin/train.py", User),
            ("/home/me/my-packages/model.py", User),
            ("/tmp/ipykernel_7/123.py", User),
            ("train.py", User),
        ] {
            assert_eq!(Author::of(path), author, "{path}");
        }
    }
}
