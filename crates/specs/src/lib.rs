//! Spec folders: reading, writing, validating and applying them.

pub mod pack;
mod patterns;

fn sorted_children(folder: &std::path::Path) -> std::io::Result<Vec<std::path::PathBuf>> {
    let mut children =
        folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    children.sort();
    Ok(children)
}
