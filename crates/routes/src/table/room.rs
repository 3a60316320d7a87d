//! Finding out how many routes a table takes. Azure's limit has changed over time, and the code with which it refuses
//! is not documented, so a refused batch is halved until one fits.

/// What refusals have shown.
#[derive(Debug, Default)]
pub(super) struct Room {
    /// The smallest size of table that was refused.
    refused_at: Option<usize>,
    /// A Node whose route was refused on its own, while another's is tried in its place.
    suspect: Option<String>,
    is_full: bool,
    /// Nodes whose routes Azure refuses although the table has room.
    refused_nodes: Vec<String>,
}

impl Room {
    /// The size to which a table of `size` routes may grow in the next write.
    pub(super) fn capacity(&self, size: usize) -> usize {
        match self.refused_at {
            None => usize::MAX,
            Some(_) if self.suspect.is_some() => size + 1,
            Some(refused_at) => size.max((size + refused_at) / 2),
        }
    }

    /// The Nodes to leave out of the next write.
    pub(super) fn set_aside(&self) -> impl Iterator<Item = &String> {
        self.refused_nodes.iter().chain(&self.suspect)
    }

    /// Azure refused to let the table grow from `size` to `wanted`, with routes of which the first is `node`'s.
    pub(super) fn refused(&mut self, size: usize, wanted: usize, node: &str) {
        self.refused_at = Some(wanted);
        if self.suspect.take().is_some() {
            self.is_full = true;
        } else if wanted == size + 1 && !self.is_full {
            self.suspect = Some(node.to_owned());
        }
    }

    /// Azure let the table grow.
    pub(super) fn accepted(&mut self) {
        if let Some(suspect) = self.suspect.take() {
            self.refused_nodes.push(suspect);
            self.refused_at = None;
        }
    }
}
