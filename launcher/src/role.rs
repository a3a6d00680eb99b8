//! What each child is for, and its name in the log.

use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Router,
    /// Finds, checks and downloads the model, and exits.
    Prepare,
    Shard {
        group: u32,
        rank: u32,
    },
    /// Holds a group's place on a cluster, and speaks for its shards there. They end when it does.
    Placement {
        group: u32,
    },
}

impl Role {
    pub fn group(self) -> Option<u32> {
        match self {
            Self::Shard { group, .. } | Self::Placement { group } => Some(group),
            Self::Router | Self::Prepare => None,
        }
    }

    /// The shard that this role speaks for.
    pub fn shard(self, rank: u32) -> Self {
        self.group().map_or(self, |group| Self::Shard { group, rank })
    }
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Router => write!(formatter, "router"),
            Self::Prepare => write!(formatter, "model"),
            Self::Shard { group, rank } => write!(formatter, "shard {rank}{}", of_replica(*group)),
            Self::Placement { group } => write!(formatter, "placement{}", of_replica(*group)),
        }
    }
}

/// Follows the name of a shard, where there are several groups.
pub fn of_replica(group: u32) -> String {
    if group == 0 { String::new() } else { format!(" of replica {group}") }
}
