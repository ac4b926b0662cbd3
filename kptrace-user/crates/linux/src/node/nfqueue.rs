//! The NFQUEUEs that programs read in this network namespace.

use std::fs;

/// One line of `/proc/net/netfilter/nfnetlink_queue`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Queue {
    pub number: u32,
    /// The packets that wait for a verdict.
    pub waiting: u32,
    /// Rises by one with each packet that is queued.
    pub last_id: u32,
}

/// The file is missing when its module is not loaded, and then there are none.
pub fn read() -> Vec<Queue> {
    parse(&fs::read_to_string("/proc/net/netfilter/nfnetlink_queue").unwrap_or_default())
}

fn parse(text: &str) -> Vec<Queue> {
    let queue = |line: &str| {
        let column = |index| line.split_whitespace().nth(index)?.parse().ok();
        Some(Queue { number: column(0)?, waiting: column(2)?, last_id: column(7)? })
    };
    text.lines().filter_map(queue).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_is_a_queue() {
        let text = "    7   4242    95 2 65531     0     0      600  1\n    8 3758096385     0 2 65531     0     0        0  1\n";
        let expected = [Queue { number: 7, waiting: 95, last_id: 600 }, Queue { number: 8, waiting: 0, last_id: 0 }];
        assert_eq!(parse(text), expected);
    }
}
