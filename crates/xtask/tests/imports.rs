//! No module of `vmm` imports one that imports it, directly or by way of others.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

type ModulePath = Vec<String>;

/// Each module's code, without its comments and its tests.
fn read(path: &Path, module: ModulePath, all: &mut BTreeMap<ModulePath, String>) {
    let text = fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = code.lines().filter(|it| !it.trim().starts_with("//"));
    let lines = Vec::from_iter(lines);
    let folder = match path.file_stem().unwrap().to_str().unwrap() {
        "lib" | "mod" => path.parent().unwrap().to_owned(),
        _ => path.with_extension(""),
    };
    for line in &lines {
        if let [.., "mod", name] = Vec::from_iter(line.split(' '))[..]
            && let Some(name) = name.strip_suffix(';').filter(|&name| name != "tests")
        {
            let files = [format!("{name}.rs"), format!("{name}/mod.rs")].map(|it| folder.join(it));
            let file = files.into_iter().find(|it| it.exists()).unwrap();
            read(&file, [&module[..], &[name.into()]].concat(), all);
        }
    }
    all.insert(module, lines.join("\n"));
}

/// The paths of the tree that `text` starts with, as in `a::{b, c::d}`, and the rest of the text.
fn expand(text: &str) -> (Vec<ModulePath>, &str) {
    let text = text.trim_start();
    if let Some(mut rest) = text.strip_prefix('{') {
        let mut paths = Vec::new();
        while !rest.starts_with('}') {
            let (more, after) = expand(rest);
            paths.extend(more);
            rest = after[after.find([',', '}']).unwrap()..].trim_start_matches([',', ' ', '\n']);
        }
        return (paths, &rest[1..]);
    }
    let end = text.find(|it: char| !it.is_alphanumeric() && it != '_');
    let (name, rest) = text.split_at(end.unwrap_or(text.len()));
    let (tails, rest) = (rest.strip_prefix("::")).map_or((vec![Vec::new()], rest), expand);
    let join = |tail| [vec![name.to_owned()], tail].concat();
    (tails.into_iter().map(join).collect(), rest)
}

fn paths_after<'a>(code: &'a str, word: &'a str) -> impl Iterator<Item = ModulePath> + 'a {
    (code.match_indices(word)).flat_map(move |(at, _)| expand(&code[at + word.len()..]).0)
}

/// The module that defines what `path` names in the module `from`, if that is of this crate.
fn resolve(all: &BTreeMap<ModulePath, String>, from: &[String], path: &[String]) -> ModulePath {
    let Some((first, rest)) = path.split_first() else {
        return from.into();
    };
    let child = [from, std::slice::from_ref(first)].concat();
    match first.as_str() {
        "crate" => resolve(all, &[], rest),
        "super" => resolve(all, &from[..from.len() - 1], rest),
        _ if all.contains_key(&child) => resolve(all, &child, rest),
        _ => match paths_after(&all[from], "use ")
            .find(|it| it.len() > 1 && it.last() == Some(first))
        {
            Some(source) if source[0] != *first => resolve(all, from, &source),
            _ => from.into(),
        },
    }
}

/// For each module, those beside it that it or its children import.
fn imports(all: &BTreeMap<ModulePath, String>) -> BTreeMap<String, BTreeSet<String>> {
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    for (module, code) in all {
        assert!(
            !code.contains("super::*") && !code.contains("crate::*"),
            "{module:?} hides its imports"
        );
        for start in ["crate", "super"] {
            for path in paths_after(code, &format!("{start}::")) {
                let target = resolve(all, module, &[vec![start.into()], path].concat());
                if let Some(fork) = module
                    .iter()
                    .zip(&target)
                    .position(|(own, other)| own != other)
                {
                    let [from, to] = [module, &target].map(|it| it[..=fork].join("::"));
                    imports.entry(from).or_default().insert(to);
                }
            }
        }
    }
    imports
}

fn vmm() -> BTreeMap<ModulePath, String> {
    let (root, mut all) = (Path::new(env!("CARGO_MANIFEST_DIR")), BTreeMap::new());
    read(&root.join("../vmm/src/lib.rs"), Vec::new(), &mut all);
    all
}

/// Takes away each module that imports none of the others, until only those in or above a cycle are left.
fn cycles(mut imports: BTreeMap<String, BTreeSet<String>>) -> BTreeMap<String, BTreeSet<String>> {
    loop {
        let (before, left) = (
            imports.clone(),
            BTreeSet::from_iter(imports.keys().cloned()),
        );
        let imported = BTreeSet::from_iter(imports.values().flatten().cloned());
        imports.retain(|name, others| {
            others.retain(|other| left.contains(other));
            !others.is_empty() && imported.contains(name)
        });
        if imports == before {
            return imports;
        }
    }
}

#[test]
fn no_module_of_vmm_imports_one_that_imports_it() {
    let mut imports = imports(&vmm());
    assert_eq!(cycles(imports.clone()), BTreeMap::new());
    // The check can fail.
    imports.get_mut("plan").unwrap().insert("machine".into());
    assert!(cycles(imports).contains_key("plan"));
}

#[test]
fn each_part_of_vmm_knows_only_what_it_should() {
    let imports = imports(&vmm());
    for (part, known) in [
        ("spec", &["error", "files"][..]),
        ("plan", &["error", "spec"]),
        ("lifecycle", &["error", "event", "spec"]),
    ] {
        assert!(
            imports[part].iter().all(|it| known.contains(&&**it)),
            "{part}: {:?}",
            imports[part]
        );
    }
}

#[test]
fn no_two_types_of_vmm_have_one_name() {
    let code = Vec::from_iter(vmm().into_values()).join("\n");
    let mut names = BTreeSet::new();
    for word in ["struct ", "enum ", "trait "] {
        for name in paths_after(&code, word)
            .flatten()
            .filter(|it| !it.is_empty())
        {
            assert!(names.insert(name.clone()), "{name}");
        }
    }
    assert!(names.contains("Machine"));
}
