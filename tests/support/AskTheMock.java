import java.io.File;
import java.net.HttpURLConnection;
import java.net.Proxy;
import java.net.URI;
import java.nio.file.Files;
import java.util.List;
import java.util.Map;
import java.util.Set;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;

/** Has a broker accept a token that a mock answers with 200. The files in the directory `mocks` hold their URLs. */
public class AskTheMock implements AuthenticateCallbackHandler {
    record Token(String value, Set<String> scope, long lifetimeMs, String principalName, Long startTimeMs)
        implements OAuthBearerToken {}

    public void handle(Callback[] callbacks) throws java.io.IOException {
        for (Callback each : callbacks) {
            if (each instanceof OAuthBearerValidatorCallback callback) {
                if (isAccepted(callback.tokenValue())) {
                    long now = System.currentTimeMillis();
                    callback.token(new Token(callback.tokenValue(), Set.of(), now + 900_000, "role", now));
                } else {
                    callback.error("invalid_token", null, null);
                }
            }
        }
    }

    static boolean isAccepted(String token) throws java.io.IOException {
        for (File mock : new File(System.getProperty("mocks")).listFiles()) {
            try {
                var url = URI.create(Files.readString(mock.toPath()) + "/" + token).toURL();
                if (((HttpURLConnection) url.openConnection(Proxy.NO_PROXY)).getResponseCode() == 200) return true;
            } catch (java.io.IOException | IllegalArgumentException gone) {
                // Its test has ended, or is only now writing the file.
            }
        }
        return false;
    }

    public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> entries) {}

    public void close() {}
}
