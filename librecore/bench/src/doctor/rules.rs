//! Rules: a line each, with a pattern of metrics and how much worse than the baseline they may be.

use recore_common::{Result, error, require};

use crate::pattern::Pattern;

#[derive(derive_more::Display)]
#[display("{pattern} on line {line}")]
pub struct Rule {
    line: usize,
    pub pattern: Pattern,
    /// In percent.
    pub tolerance: f64,
}

impl Rule {
    /// At least one.
    pub fn parse(text: &str) -> Result<Vec<Self>> {
        let lines = (1..).zip(text.lines().map(|line| line.split('#').next().unwrap_or(line).trim()));
        let parse = |(line, text)| {
            Self::parse_one(line, text).ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "line {line} must be a pattern and a percentage, as in \"memory/*/triad 10%\"; got {:?}",
                    text.chars().take(80).collect::<String>()
                )
            })
        };
        let rules = lines.filter(|(_, text)| !text.is_empty()).map(parse).collect::<Result<Vec<_>>>()?;
        require!(!rules.is_empty(), "it has no rule; write one such as \"memory/*/triad 10%\"");
        Ok(rules)
    }

    fn parse_one(line: usize, text: &str) -> Option<Self> {
        let (pattern, tolerance) = text.split_once(char::is_whitespace)?;
        let tolerance: f64 = tolerance.strip_suffix('%')?.trim().parse().ok()?;
        (tolerance >= 0.0 && tolerance.is_finite()).then(|| Self { line, pattern: pattern.into(), tolerance })
    }
}

#[test]
fn rules_may_have_comments_and_blank_lines() {
    let rules = Rule::parse("# Ours\n\ndisk\t20 %  # noisy\n memory/*/triad 2.5%").unwrap();
    let found: Vec<_> = rules.iter().map(|rule| format!("{rule}: {}", rule.tolerance)).collect();
    assert_eq!(found, ["\"disk\" on line 3: 20", "\"memory/*/triad\" on line 4: 2.5"]);
}

#[test]
fn a_bad_line_is_named() {
    for line in ["disk", "disk 0.1", "disk -5%", "disk nan%", "disk inf%", "disk 2,5%", "disk copy 5%", "5%"]
    {
        let error = Rule::parse(&format!("copy 1%\n{line}")).err().unwrap().to_string();
        assert!(error.starts_with("line 2 ") && error.contains(line), "{error}");
    }
    assert!(Rule::parse("# None\n").is_err());
}
