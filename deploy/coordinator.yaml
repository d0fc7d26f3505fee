# The coordinator on Kubernetes. Set `image` to where you pushed tabir-server, then:
#   kubectl create secret generic tabir-identity --from-file=certs/server
#   kubectl create configmap tabir-job --from-file=job
#   kubectl apply -f deploy/coordinator.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tabir-run
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 10Gi }
---
# A Job, since a run ends. A pod that dies is replaced, and resumes from the volume.
apiVersion: batch/v1
kind: Job
metadata:
  name: tabir-coordinator
spec:
  backoffLimit: 100
  podFailurePolicy:
    rules:
      - action: FailJob # bad input, which another try cannot mend
        onExitCodes: { operator: In, values: [2] }
  template:
    metadata:
      labels: { app: tabir-coordinator }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false # their variables would begin with TABIR_ too
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: coordinator
          image: registry.example/tabir-server:0.1.0
          args: [server]
          env:
            - { name: TABIR_LOG_FORMAT, value: json }
          ports:
            - { name: federation, containerPort: 8443 }
          # The kubelet's own gRPC probe cannot present a certificate.
          readinessProbe: &probe
            exec: { command: [tabir, status, /out, --check] }
            periodSeconds: 10
            timeoutSeconds: 10
          livenessProbe: { <<: *probe, failureThreshold: 12 }
          startupProbe: { <<: *probe, failureThreshold: 60 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: identity, mountPath: /identity, readOnly: true }
            - { name: job, mountPath: /job, readOnly: true }
            - { name: run, mountPath: /out }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: identity, secret: { secretName: tabir-identity, defaultMode: 288 } } # 0440
        - { name: job, configMap: { name: tabir-job } }
        - { name: run, persistentVolumeClaim: { claimName: tabir-run } }
        - { name: tmp, emptyDir: {} }
---
# TCP is passed through: a proxy that ended TLS would hide the sites' certificates.
apiVersion: v1
kind: Service
metadata:
  name: tabir-coordinator
spec:
  type: LoadBalancer
  selector: { app: tabir-coordinator }
  ports:
    - { name: federation, port: 8443, targetPort: federation }
