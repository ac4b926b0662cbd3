//! Reads a node's rules or a saved dump for a prediction, and shows the result.

pub mod file;
mod fragment;
pub mod sources;
mod view;

pub use file::Saved;
pub use fragment::Fragment;
pub use view::Explanation;
