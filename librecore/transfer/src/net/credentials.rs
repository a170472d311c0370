//! Tokens and certificates, kept up to date with their files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, fs};

use recore_common::{Error, Result, error, require};

use super::tls::{self, Tls};

/// What each file held at one time, or why it could not be read.
type Contents = BTreeMap<PathBuf, Result<Vec<u8>, String>>;

pub enum Token {
    Text(String),
    File(PathBuf),
}

/// Where the credentials come from.
pub struct Sources {
    pub token: Option<Token>,
    pub read_token: Option<Token>,
    pub tls: Option<tls::Settings>,
    /// How long a listener still takes a token or an authority that has been replaced.
    pub overlap: Duration,
}

/// Those in force at one time.
pub struct Credentials {
    /// Each with whether it only reads, the newest first. The first that matches decides.
    pub tokens: Vec<(String, bool)>,
    pub tls: Option<Tls>,
}

pub struct Reloader {
    sources: Sources,
    /// The working directory at the start, which relative paths keep referring to.
    directory: PathBuf,
    current: Mutex<Arc<Credentials>>,
    /// Why the files as they now are have not been loaded.
    failure: Mutex<Option<Error>>,
    /// Held while files are read, which no log-in waits for.
    versions: Mutex<Versions>,
}

struct Versions {
    last_read: Contents,
    loaded: Contents,
    /// With when each was replaced, the newest first.
    replaced: Vec<(Contents, Instant)>,
}

impl Reloader {
    pub fn new(sources: Sources) -> Result<Self> {
        let directory = env::current_dir().unwrap_or_default();
        let loaded: Contents =
            sources.groups().concat().into_iter().map(|path| (path.into(), read(path))).collect();
        let current = Mutex::new(Arc::new(sources.load(&loaded, &[])?));
        let versions = Versions { last_read: loaded.clone(), loaded, replaced: Vec::new() };
        Ok(Self { sources, directory, current, failure: Mutex::default(), versions: Mutex::new(versions) })
    }

    pub fn current(&self) -> Arc<Credentials> {
        self.current.lock().unwrap().clone()
    }

    pub fn failure(&self) -> Option<Error> {
        self.failure.lock().unwrap().clone()
    }

    /// For a client, which takes the usable files as they are now.
    pub fn refresh(&self) -> Arc<Credentials> {
        let mut versions = self.versions.lock().unwrap();
        let now = read_again(&self.directory, &versions.loaded);
        let (usable, _) = self.sources.usable(now, &versions.loaded);
        if usable != versions.loaded {
            self.install(&usable, &[]);
            versions.loaded = usable;
        }
        self.current()
    }

    /// For a listener. A change counts once two polls agree, so that half of a token never becomes one.
    pub fn poll(&self) {
        let Versions { last_read, loaded, replaced } = &mut *self.versions.lock().unwrap();
        let (now, count) = (read_again(&self.directory, loaded), replaced.len());
        let mut is_new = false;
        if std::mem::replace(last_read, now.clone()) == now {
            let (usable, failure) = self.sources.usable(now, loaded);
            self.report(failure);
            is_new = usable != *loaded;
            if is_new {
                replaced.insert(0, (std::mem::replace(loaded, usable), Instant::now()));
                tracing::warn!("loaded new tokens or certificates");
            }
        }
        replaced.retain(|(_, when)| when.elapsed() < self.sources.overlap);
        if is_new || replaced.len() != count {
            self.install(loaded, &Vec::from_iter(replaced.iter().map(|(contents, _)| contents)));
        }
    }

    fn install(&self, contents: &Contents, earlier: &[&Contents]) {
        let credentials = self.sources.load(contents, earlier).expect("each has been loaded before");
        *self.current.lock().unwrap() = Arc::new(credentials);
    }

    fn report(&self, failure: Option<Error>) {
        let before = std::mem::replace(&mut *self.failure.lock().unwrap(), failure.clone());
        if let Some(cause) = failure.filter(|it| before.as_ref() != Some(it)) {
            tracing::error!(
                cause = cause.message,
                "a file is unusable, so what it held before stays in force"
            );
        }
    }
}

/// For a client of another protocol.
pub struct TokenFile(Reloader);

impl TokenFile {
    pub fn open(path: PathBuf) -> Result<Self> {
        let token = Some(Token::File(path));
        Reloader::new(Sources { token, read_token: None, tls: None, overlap: Duration::ZERO }).map(Self)
    }

    /// What the file holds now, or else the last token that it held.
    pub fn token(&self) -> String {
        self.0.refresh().tokens[0].0.clone()
    }
}

impl Sources {
    /// The files, in groups that are usable or not as a whole.
    fn groups(&self) -> Vec<Vec<&Path>> {
        let tokens = [&self.token, &self.read_token].into_iter().filter_map(|token| match token {
            Some(Token::File(path)) => Some(vec![path.as_path()]),
            _ => None,
        });
        tokens.chain(self.tls.iter().flat_map(tls::Settings::groups)).collect()
    }

    /// `new`, with `old` in place of the groups that are unusable, so that they hold back no other. Also says why.
    fn usable(&self, new: Contents, old: &Contents) -> (Contents, Option<Error>) {
        let Some(failure) = (new != *old).then(|| self.load(&new, &[]).err()).flatten() else {
            return (new, None);
        };
        let add = |usable: Contents, group: Vec<&Path>| {
            let mut more = usable.clone();
            more.extend(group.into_iter().map(|path| (path.into(), new[path].clone())));
            if self.load(&more, &[]).is_ok() { more } else { usable }
        };
        (self.groups().into_iter().fold(old.clone(), add), Some(failure))
    }

    fn load(&self, contents: &Contents, earlier: &[&Contents]) -> Result<Credentials> {
        let versions = [&[contents], earlier].concat();
        let mut tokens = Vec::new();
        for contents in &versions {
            let text = |token: &Option<Token>| token.as_ref().map(|it| it.text(contents)).transpose();
            let (token, read_token) = (text(&self.token)?, text(&self.read_token)?);
            require!(token.is_none() || token != read_token, "read_token must differ from token");
            tokens.extend(token.map(|it| (it, false)).into_iter().chain(read_token.map(|it| (it, true))));
        }
        let load = |settings| Tls::load(settings, |path| versions.iter().map(|it| &it[path]).collect());
        Ok(Credentials { tokens, tls: self.tls.as_ref().map(load).transpose()? })
    }
}

impl Token {
    /// Without the white space, or the byte order mark, that an editor may have put around it.
    fn text(&self, contents: &Contents) -> Result<String> {
        let path = match self {
            Self::Text(text) => return Ok(text.clone()),
            Self::File(path) => path,
        };
        let unreadable =
            |cause| error!(InvalidArgument, "cannot read a token from {}: {cause}", path.display());
        let text = str::from_utf8(contents[path].as_ref().map_err(unreadable)?).unwrap_or_default();
        let token = text.trim_start_matches('\u{feff}').trim();
        require!(
            !token.is_empty() && !token.contains(char::is_control),
            "{} must hold a token, as one line of UTF-8",
            path.display()
        );
        Ok(token.into())
    }
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    fs::read(path).map_err(|cause| cause.to_string())
}

/// A pipe can be read only once.
fn read_again(directory: &Path, before: &Contents) -> Contents {
    let again = |(path, before): (&PathBuf, &Result<_, _>)| {
        let absolute = directory.join(path);
        let is_pipe = fs::metadata(&absolute).is_ok_and(|it| !it.is_file());
        (path.clone(), if is_pipe { before.clone() } else { read(&absolute) })
    };
    before.iter().map(again).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(reloader: &Reloader) -> Vec<String> {
        reloader.current().tokens.iter().map(|(token, _)| token.clone()).collect()
    }

    fn watching(path: &Path, overlap: Duration) -> Reloader {
        fs::write(path, "old\n").unwrap();
        let (token, read_token) = (Some(Token::File(path.into())), Some(Token::Text("reader".into())));
        Reloader::new(Sources { token, read_token, tls: None, overlap }).unwrap()
    }

    #[test]
    fn a_token_that_is_half_written_or_unusable_is_never_taken() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let reloader = watching(file.path(), Duration::ZERO);
        for (text, polls, in_force, has_failed) in [
            ("n", 1, "old", false),
            ("", 2, "old", true),
            ("reader", 2, "old", true),
            ("new", 2, "new", false),
        ] {
            fs::write(file.path(), text).unwrap();
            (0..polls).for_each(|_| reloader.poll());
            assert_eq!(tokens(&reloader), [in_force, "reader"]);
            assert_eq!(reloader.failure().is_some(), has_failed);
        }
    }

    #[test]
    fn an_unusable_file_holds_back_no_other() {
        let files = [0; 2].map(|_| tempfile::NamedTempFile::new().unwrap());
        let write =
            |texts: [&str; 2]| files.iter().zip(texts).for_each(|(it, text)| fs::write(it, text).unwrap());
        write(["a", "b"]);
        let [token, read_token] = files.each_ref().map(|it| Some(Token::File(it.path().into())));
        let reloader =
            Reloader::new(Sources { token, read_token, tls: None, overlap: Duration::ZERO }).unwrap();
        for (texts, in_force) in [(["c", ""], ["c", "b"]), (["", "d"], ["c", "d"]), (["d", "c"], ["d", "c"])]
        {
            write(texts);
            (0..2).for_each(|_| reloader.poll());
            assert_eq!(tokens(&reloader), in_force);
            assert_eq!(reloader.failure().is_some(), texts != in_force);
        }
    }

    #[test]
    fn a_listener_keeps_a_replaced_token_for_the_overlap_and_a_client_does_not() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let [mut listener, client] = [0; 2].map(|_| watching(file.path(), Duration::MAX));
        fs::write(file.path(), "new").unwrap();
        (0..3).for_each(|_| listener.poll());
        client.refresh();
        assert_eq!(tokens(&listener), ["new", "reader", "old", "reader"]);
        assert_eq!(tokens(&client), ["new", "reader"]);
        listener.sources.overlap = Duration::ZERO;
        listener.poll();
        assert_eq!(tokens(&listener), ["new", "reader"]);
    }
}
