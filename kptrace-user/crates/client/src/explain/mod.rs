//! Reads a saved dump for a prediction, and shows the result of any.

mod cluster;
pub mod file;
mod fragment;
mod view;

pub use cluster::{Cluster, saved};
pub use file::Saved;
pub use fragment::Fragment;
pub use view::Explanation;
