//! Choosing cases and metrics by name.

/// The first parts of names, between slashes. A part that ends with `*` stands for all that begin like it.
#[derive(Clone, Debug, derive_more::Display)]
#[display("{_0:?}")]
pub struct Pattern(String);

impl Pattern {
    /// Whether `name` is, or lies under, what it names.
    pub fn matches(&self, name: &str) -> bool {
        let mut parts = name.split('/');
        self.0.split('/').all(|wanted| {
            let fits =
                |part: &str| wanted.strip_suffix('*').map_or(part == wanted, |it| part.starts_with(it));
            parts.next().is_some_and(fits)
        })
    }
}

impl From<&str> for Pattern {
    fn from(text: &str) -> Self {
        Self(text.trim_end_matches('/').into())
    }
}

#[test]
fn patterns_match_whole_parts_from_the_start() {
    let matches = |pattern| Pattern::from(pattern).matches("copy/cuda:10/4KiB");
    assert!(
        ["*", "copy", "copy/", "copy/cuda*", "copy/*/4KiB", "copy/cuda:10/4KiB"].into_iter().all(matches)
    );
    assert!(!["", "cop", "cuda:10", "copy/cuda:1", "*/4KiB", "copy/cuda:10/4KiB/*"].into_iter().any(matches));
}
