#include "links/tls.h"

#if !defined(AIOCOLL_OPENSSL)

const bool aiocoll::TlsKey::kAvailable = false;
std::shared_ptr<const aiocoll::TlsKey> aiocoll::TlsKey::make(std::string_view) {
  throw std::logic_error("this build has no TLS");
}

#else

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <string>

namespace aiocoll {
namespace {

constexpr std::string_view kIdentity = "aiocoll";
constexpr char kCipherName[] = "TLS_AES_128_GCM_SHA256";
constexpr unsigned char kCipherId[] = {0x13, 0x01};
constexpr size_t kBatch = 128 << 10;  // of records for each system call, where OpenSSL would make one or two for each
constexpr size_t kBytesPerKey = 64 << 20;  // far below what one key of AES-GCM may seal, and still rare

template <class T, auto kFree>
using Owner = std::unique_ptr<T, std::integral_constant<decltype(kFree), kFree> >;

void require(bool succeeded) {
  if (succeeded) return;
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  throw std::system_error(ENOMEM, std::generic_category(), std::string("OpenSSL: ") + (reason ? reason : "failed"));
}

class Connection final : public Tls {
 public:
  Connection(SSL_CTX* context, std::string secret, int socket, bool dials)
      : ssl_(SSL_new(context)), secret_(std::move(secret)), socket_(socket) {
    BIO* bio = ssl_ ? BIO_new(buffers()) : nullptr;
    require(bio);
    BIO_set_data(bio, this);
    BIO_set_init(bio, 1);
    SSL_set_bio(ssl_.get(), bio, bio);
    dials ? SSL_set_connect_state(ssl_.get()) : SSL_set_accept_state(ssl_.get());
  }

  // The shared key, in the form in which OpenSSL asks for it. It takes this over.
  static SSL_SESSION* session(SSL* ssl) {
    const std::string& secret = of(SSL_get_rbio(ssl)).secret_;
    const auto* key = reinterpret_cast<const unsigned char*>(secret.data());
    Owner<SSL_SESSION, SSL_SESSION_free> session(SSL_SESSION_new());
    const bool made = session && SSL_SESSION_set1_master_key(session.get(), key, secret.size()) &&
                      SSL_SESSION_set_cipher(session.get(), SSL_CIPHER_find(ssl, kCipherId)) &&
                      SSL_SESSION_set_protocol_version(session.get(), TLS1_3_VERSION);
    return made ? session.release() : nullptr;
  }

  ssize_t shake_hands() override {
    if (forged_) return fail();
    if (shaken_) return 1;
    ERR_clear_error();
    if (const int result = SSL_do_handshake(ssl_.get()); result <= 0) return after_failure(result);
    if (!SSL_session_reused(ssl_.get())) return fail();  // which is how OpenSSL says that the key was used
    shaken_ = flush();
    return shaken_ ? 1 : -1;
  }

  ssize_t send(std::span<const char> head, std::span<const char> rest) override {
    if (const ssize_t shaken = shake_hands(); shaken <= 0) return shaken;
    if (!sealed_ && !(seal(head) && seal(rest))) return fail();
    return flush() ? std::exchange(sealed_, 0) : -1;
  }

  ssize_t receive(std::span<char> head, std::span<char> rest) override {
    if (const ssize_t shaken = shake_hands(); shaken <= 0) return shaken;
    ERR_clear_error();
    size_t got = 0;
    for (std::span<char> part : {head, rest}) {
      for (size_t read; !part.empty() && (reads_ahead_ || !got); part = part.subspan(read), got += read) {
        if (SSL_read_ex(ssl_.get(), part.data(), part.size(), &read)) continue;
        const ssize_t result = after_failure(0);  // which the next call gives again
        return got ? got : result;
      }
    }
    return got;
  }

  void read_ahead() override { reads_ahead_ = true; }
  bool has_sent() const override { return has_sent_; }

 private:
  static Connection& of(BIO* bio) { return *static_cast<Connection*>(BIO_get_data(bio)); }

  // To OpenSSL a write always succeeds, and the socket never ends: it only has nothing more just now.
  static const BIO_METHOD* buffers() {
    static const BIO_METHOD* const method = [] {
      BIO_METHOD* made = BIO_meth_new(BIO_TYPE_SOURCE_SINK | BIO_get_new_index(), "aiocoll");
      require(made);
      BIO_meth_set_ctrl(made, [](BIO*, int command, long, void*) -> long { return command == BIO_CTRL_FLUSH; });
      BIO_meth_set_write(made, [](BIO* bio, const char* data, int size) {
        of(bio).outgoing_.append(data, size);
        return size;
      });
      BIO_meth_set_read(made, [](BIO* bio, char* data, int size) {
        BIO_clear_retry_flags(bio);
        if (const size_t got = of(bio).take(data, size)) return static_cast<int>(got);
        BIO_set_retry_read(bio);
        return -1;
      });
      return made;
    }();
    return method;
  }

  size_t take(char* data, size_t size) {
    if (!reads_ahead_) return read_socket(data, size);
    if (unread_.empty()) unread_ = {incoming_.at_least(kBatch), read_socket(incoming_.at_least(kBatch), kBatch)};
    size = std::min(size, unread_.size());
    std::memcpy(data, unread_.data(), size);
    unread_ = unread_.subspan(size);
    return size;
  }

  size_t read_socket(char* data, size_t size) {
    if (read_error_ && read_error_ != EAGAIN && read_error_ != EINTR) return 0;  // the kernel tells it only once
    const ssize_t got = recv(socket_, data, size, MSG_DONTWAIT);
    read_error_ = got < 0 ? errno : 0;
    return std::max<ssize_t>(got, 0);
  }

  bool seal(std::span<const char> bytes) {
    size_t size = std::min(bytes.size(), kBatch - sealed_);
    if (!size) return true;
    ERR_clear_error();
    if ((sealed_by_key_ += size) > kBytesPerKey) {
      sealed_by_key_ = size;
      if (!SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED)) return false;
    }
    sealed_ += size;
    return SSL_write_ex(ssl_.get(), bytes.data(), size, &size);
  }

  bool flush() {
    while (flushed_ < outgoing_.size()) {
      const ssize_t sent =
          ::send(socket_, &outgoing_[flushed_], outgoing_.size() - flushed_, MSG_NOSIGNAL | MSG_DONTWAIT);
      if (sent < 0) return false;
      flushed_ += sent;
      has_sent_ = true;
    }
    outgoing_.clear();
    flushed_ = 0;
    return true;
  }

  // An end without TLS's own goodbye is no attack: every message carries its length, so none is taken for whole.
  ssize_t after_failure(int result) {
    if (SSL_get_error(ssl_.get(), result) != SSL_ERROR_WANT_READ) return fail();
    if (!shaken_ && read_error_ == EAGAIN && !flush()) return -1;
    errno = read_error_;
    return read_error_ ? -1 : 0;
  }

  ssize_t fail() {
    forged_ = true;
    ERR_clear_error();  // the thread's queue is also that of Python's ssl and hashlib
    flush();            // the alert that tells the peer
    errno = kForged;
    return -1;
  }

  const Owner<SSL, SSL_free> ssl_;
  const std::string secret_;
  const int socket_;
  std::string outgoing_;
  size_t flushed_ = 0;
  size_t sealed_ = 0,
         sealed_by_key_ = 0;  // the caller's bytes: those in outgoing_, and those since the last key update
  Bytes incoming_;
  std::span<const char> unread_;
  int read_error_ = 0;  // of the last read, or 0 if it met the end
  bool shaken_ = false, forged_ = false, reads_ahead_ = false, has_sent_ = false;
};

class Key final : public TlsKey {
 public:
  explicit Key(std::string_view secret) : context_(SSL_CTX_new(TLS_method())), secret_(secret) {
    SSL_CTX* context = context_.get();
    require(context && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
            SSL_CTX_set_ciphersuites(context, kCipherName) && SSL_CTX_set_num_tickets(context, 0));
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX);  // or a token that leaks would open recorded traffic
    SSL_CTX_set_psk_use_session_callback(
        context, [](SSL* ssl, const EVP_MD*, const unsigned char** name, size_t* size, SSL_SESSION** session) -> int {
          *name = reinterpret_cast<const unsigned char*>(kIdentity.data());
          *size = kIdentity.size();
          return (*session = Connection::session(ssl)) != nullptr;
        });
    SSL_CTX_set_psk_find_session_callback(context, [](SSL* ssl, const unsigned char*, size_t, SSL_SESSION** session) {
      return static_cast<int>((*session = Connection::session(ssl)) != nullptr);
    });
  }

  std::unique_ptr<Tls> start(int socket, bool dials) const override {
    return std::make_unique<Connection>(context_.get(), secret_, socket, dials);
  }

 private:
  const Owner<SSL_CTX, SSL_CTX_free> context_;
  const std::string secret_;
};

}  // namespace

const bool TlsKey::kAvailable = true;

std::shared_ptr<const TlsKey> TlsKey::make(std::string_view secret) {
#if defined(AIOCOLL_BUNDLED_OPENSSL)
  // The host's configuration is for the host's OpenSSL, and may name providers, such as FIPS, that this one lacks.
  // Nor may an exit free the library under threads that still use it.
  require(OPENSSL_init_ssl(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_ATEXIT, nullptr));
#endif
  return std::make_shared<Key>(secret);
}

}  // namespace aiocoll

#endif
